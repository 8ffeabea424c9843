"""Batch requests: cut to SQS's limits, sent in parallel, and answered entry by entry."""

import threading
import time
from collections.abc import Callable, Mapping

from babelqueue.core.batching import batches_within
from babelqueue.exceptions import TransportError
from babelqueue.transports.sqs.mapping import MAX_BYTES, Entry, size_of
from babelqueue.transports.sqs.service import RefusedError, Service

MAX_ENTRIES = 10
PARALLEL_REQUESTS = 8
_PAUSES = (0.05, 0.2)
"""Before each further try of the entries that SQS failed through no fault of ours."""

Errors = dict[int, TransportError]


def apply(
    service: Service,
    operation: str,
    queue: str,
    entries: Mapping[int, Entry],
    *,
    in_order: bool = False,
) -> Errors:
    """The error of each entry that SQS did not confirm, under the entry's number."""
    batches = list(batches_within(entries, lambda at: size_of(entries[at]), MAX_ENTRIES, MAX_BYTES))
    waiting = iter(batches)
    unconfirmed = set(entries)
    errors: Errors = {}
    halts: list[Exception] = []

    def send(batch: list[int]) -> list[int]:
        """Returns the entries that are worth another try."""
        request = [{"Id": str(at), **entries[at]} for at in batch]
        answer = service.call(operation, queue, Entries=request)
        unconfirmed.difference_update([int(each["Id"]) for each in answer.get("Successful", ())])
        failed = {
            int(each["Id"]): RefusedError(operation, queue, each["Code"], each["SenderFault"])
            for each in answer.get("Failed", ())
        }
        errors.update(failed)
        if failed and in_order:
            raise failed[min(failed)]  # another try would put it behind those that follow it
        return [at for at, error in failed.items() if not error.is_our_fault]

    def work() -> None:
        try:
            while not halts and (batch := next(waiting, None)):
                batch = send(batch)
                for pause in _PAUSES:
                    if batch:
                        time.sleep(pause)
                        batch = send(batch)
        except Exception as error:
            halts.append(error)  # the other batches would each wait to fail in the same way

    in_parallel(work, 1 if in_order else min(len(batches), PARALLEL_REQUESTS))
    cause = halts[0] if halts else TransportError(f"SQS left part of {operation} unanswered")
    if not isinstance(cause, TransportError):
        raise cause
    return {at: errors.get(at, cause) for at in sorted(unconfirmed)}


def in_parallel(work: Callable[[], None], count: int) -> None:
    # Not an executor, which refuses work once the main thread has ended.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
