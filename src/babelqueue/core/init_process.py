"""Reaps orphaned processes when a worker is PID 1, as it is in a container with no init."""

import os
import signal
import sys

_FROM_THE_KERNEL = 0x80
"""Linux's SI_KERNEL."""


def run_under_an_init() -> None:
    """If this is PID 1, fork. The child returns, and the parent reaps until the child has ended.

    One process cannot do both jobs, since it would also reap the children that handlers wait for.
    """
    if os.getpid() != 1:
        return
    forwarded = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    awaited = forwarded | {signal.SIGCHLD}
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


def restart_under_an_init() -> None:
    """If this is PID 1, become the init and run the same command again as its child.

    For a process that has already loaded the user's code, whose threads a fork would leave behind.
    """
    if os.getpid() != 1:
        return
    os.execv(sys.executable, [sys.executable, "-I", "-S", __file__, *own_command()[1:]])


def own_command() -> list[str]:
    """What starts this program again, with the same arguments."""
    # The script's absolute path, since the user's code may have changed the working folder.
    script = getattr(sys.modules["__main__"], "__file__", sys.argv[0])
    return [
        sys.executable,
        *(script if word == sys.argv[0] else word for word in sys.orig_argv[1:]),
    ]


if __name__ == "__main__":
    run_under_an_init()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
