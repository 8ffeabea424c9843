"""What a container's first process owes to the others: reaping orphans."""

import os
import signal

_FROM_THE_KERNEL = 0x80
"""Linux's SI_KERNEL."""


def run_under_an_init() -> None:
    """If this is PID 1, fork. The child returns, and the parent reaps until the child has ended.

    One process cannot do both jobs, since it would also reap the children that handlers wait for.
    """
    if os.getpid() != 1:
        return
    passed_on = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    awaited = passed_on | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (worker := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo != signal.SIGCHLD:
            # A terminal's Ctrl-C reaches the worker too, and a second one would end it at once.
            if received.si_code != _FROM_THE_KERNEL:
                os.kill(worker, received.si_signo)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
