"""Reserves, renews and settles the messages of one SQS queue."""

import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import BabelQueueError, LeaseLostError, TransportError
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.sqs.batches import Errors
from babelqueue.transports.sqs.leases import Leases, Receipt, is_stale
from babelqueue.transports.sqs.receiver import Receiver
from babelqueue.transports.sqs.sender import Sender
from babelqueue.transports.sqs.service import RefusedError, Service
from babelqueue.transports.sqs.suspects import Suspects
from babelqueue.transports.sqs.trials import Trials

log = logging.getLogger("babelqueue.sqs")

_FINAL = (Action.ACK, Action.DEAD_LETTER)
_FRESH = 0.8
"""A lease with more than this share left is not worth a request."""


class SqsConsumer(Consumer):
    has_lasting_receipts = True

    def __init__(self, service: Service, sender: Sender, queue: str) -> None:
        self._queue = queue
        self._is_fifo = service.settings.fifo
        self._sender = sender
        self._leases = Leases(service, queue)
        self._suspects = Suspects(self._leases.seconds)
        self._trials = Trials(service, queue)
        self._receiver = Receiver(service, queue, self._leases, self._suspects)

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        reserved = self._receiver.take(limit, wait)
        if self._is_fifo:
            self._sender.note_origins(reserved)
        if reserved and reserved[0].lapses:
            self._suspects.note_trial()
            self._trials.begin(reserved[0])
        return reserved

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        fresh = time.monotonic() + _FRESH * self._leases.seconds
        due = [d for d in held if d.receipt.is_held() and d.receipt.lapses_at < fresh]
        if errors := self._leases.extend(due):
            error = errors[min(errors)]
            if not isinstance(error, RefusedError):
                raise error
            # Raising would keep the worker from other messages until these leases lapsed.
            log.warning("could not renew the lease of %d: %s", len(errors), error)
        return [delivery for delivery in held if not delivery.receipt.is_held()]

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        held = {at: each for at, each in enumerate(batch) if each.delivery.receipt.is_held()}
        errors: dict[int, BabelQueueError] = {
            at: self._lease_lost() for at in range(len(batch)) if at not in held
        }
        dead = {at: each for at, each in held.items() if each.action is Action.DEAD_LETTER}
        errors |= self._sender.dead_letter(dead)
        finished = {
            at: each.delivery
            for at, each in held.items()
            if each.action in _FINAL and at not in errors
        }
        returning = {at: each for at, each in held.items() if each.action not in _FINAL}
        for at, error in (self._delete(finished) | self._give_back(returning)).items():
            errors[at] = self._lease_lost() if is_stale(error) else error
        for at, settlement in held.items():
            if at not in errors or isinstance(errors[at], LeaseLostError):
                settlement.delivery.receipt.void()
        return [Failure(batch[at], errors[at]) for at in sorted(errors)]

    def close(self) -> None:
        self._receiver.close()

    def write_receipt(self, delivery: Delivery) -> str:
        self._trials.adjourn(delivery)  # Whoever reads the receipt knows of no trial.
        receipt: Receipt = delivery.receipt
        return receipt.written()

    def read_receipt(self, text: str) -> Delivery:
        """SQS gives no body for a receipt, and needs none to settle it."""
        receipt = Receipt.read(text)
        left = min(math.ceil(receipt.lapses_at - time.monotonic()), receipt.longest_visibility())
        if left <= 0:
            raise self._lease_lost()
        # SQS confirms a deletion by a stale receipt, but refuses to hide what is not in flight.
        for error in self._leases.hide({0: (receipt, left)}).values():
            raise self._lease_lost() if is_stale(error) else error
        return Delivery(b"", receipt)

    def _delete(self, deliveries: Mapping[int, Delivery]) -> Errors:
        errors = self._leases.delete({at: each.receipt for at, each in deliveries.items()})
        for at in deliveries.keys() - errors:
            with contextlib.suppress(TransportError):  # A tag without its message is harmless.
                self._trials.end(deliveries[at])
        return errors

    def _give_back(self, settlements: Mapping[int, Settlement]) -> Errors:
        errors: Errors = {}
        terms: dict[int, tuple[Receipt, int]] = {}
        for at, settlement in settlements.items():
            action, delivery = settlement.action, settlement.delivery
            try:
                # First, or its next holder would read that this one had died.
                (self._trials.end if action is Action.RETRY else self._trials.adjourn)(delivery)
            except TransportError as error:
                errors[at] = error
                continue
            if action is not Action.RELEASE or settlement.error:
                self._suspects.note_survival(delivery.receipt.message)
            if action is Action.RELEASE and delivery.lapses and not settlement.delay:
                # The worker is clearing its lanes for it. At SQS it would lose its turn.
                self._receiver.park(replace(delivery, receipt=replace(delivery.receipt)))
            elif action is not Action.LEAVE:
                terms[at] = delivery.receipt, self._delay_of(settlement)
        return errors | self._leases.hide(terms)

    def _delay_of(self, settlement: Settlement) -> int:
        delay = settlement.copy.delay if settlement.copy else settlement.delay
        longest: int = settlement.delivery.receipt.longest_visibility()
        if delay > longest:
            log.warning(
                "a message on %r comes back after %d s, not %g s: the limit on SQS is 12 hours",
                self._queue,
                longest,
                delay,
            )
        return math.ceil(min(delay, longest))

    def _lease_lost(self) -> LeaseLostError:
        return LeaseLostError(
            f"a message on {self._queue!r} was settled already, or its lease lapsed"
        )
