"""Publishes the ticks that are due. Every worker does this, and the store settles who sends which.

A worker *claims* a tick by moving the schedule's cursor past it and listing it there, in one
compare-and-set. It then sends the tick, and takes it off the list. If the claim runs out first,
another worker sends the same message.

Of two definitions of a name, that of the worker which started last is in force. Workers with the
other stand by, and take over if the cursor is no longer renewed. Both move the same cursor.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from babelqueue.core.messages import Outgoing
from babelqueue.exceptions import BabelQueueError
from babelqueue.jobs.schedules import records
from babelqueue.jobs.schedules.due import due_ticks
from babelqueue.jobs.schedules.messages import id_of, messages_of
from babelqueue.jobs.schedules.overlap import PreviousRuns
from babelqueue.jobs.schedules.records import CURSORS, DEFINITIONS, TTL, Claim, Cursor, Definition
from babelqueue.jobs.store import JobStore
from babelqueue.publishing.publisher import Publisher
from babelqueue.state.base import Key, Put, Record, StateStore, version_of

log = logging.getLogger("babelqueue.schedules")

CLAIM_FOR = 5_000
LOOK_EVERY = 2_000
_RENEW_AFTER = 3_000
_RETRY_SEND_AFTER = 1_000
_STORE_DEFINITION_EVERY = 86_400_000
_MOST_TICKS_A_TURN = 1_000
"""So that a worker can send what it has claimed long before the claims run out."""
_WARN_EVERY = 30_000


class Slot(Struct, eq=False):
    """A schedule, as this worker last saw it."""

    definition: Definition
    key: Key
    record: Record | None = None
    has_joined: bool = False
    """Whether this worker's definition has been in force."""
    wake_at: int = 0
    """When there will be something to send."""
    last_seen: Record | None = None


class Move(Struct):
    """A change that a worker proposes for a cursor."""

    slot: Slot
    cursor: Cursor
    claims: list[Claim] = []
    stores_definition: bool = False
    missed_since: int = 0
    is_overlapping: bool = False


class Scheduler:
    """Times are Unix milliseconds. One thread uses it."""

    def __init__(
        self,
        definitions: Sequence[Definition],
        jobs: JobStore,
        publisher: Publisher,
        clock: Callable[[], float] | None = None,
        state: StateStore | None = None,
    ) -> None:
        """A test may give its own `clock`, and a `state` for the schedules' records."""
        self.send_error: Exception | None = None
        """Why the latest turn left a tick unsent."""
        self._slots = [Slot(each, records.cursor_key(each)) for each in definitions]
        self._jobs = jobs
        self._state = state or jobs.state
        self._publisher = publisher
        self._clock = clock or jobs.now
        self._started_at = self._looked_at = self._warned_at = 0
        self._unconfirmed: list[tuple[Slot, list[Claim], bool]] = []
        """What was sent or could not be, while the store has yet to hear of it."""

    def now(self) -> int:
        return round(self._clock() * 1000)

    def next_send(self) -> int:
        return min(slot.wake_at for slot in self._slots)

    def next_turn(self) -> int:
        return min(self.next_send(), self._looked_at + LOOK_EVERY)

    def turn(self) -> None:
        """Raises if the store does. Call it again at `next_turn`."""
        now, self.send_error = self.now(), None
        self._started_at = self._started_at or now
        self._confirm()
        should_look = not 0 <= now - self._looked_at < LOOK_EVERY
        slots = [slot for slot in self._slots if should_look or slot.wake_at <= now]
        self._read(slots)
        if should_look:
            self._looked_at = now
        moves = self._claim(slots)
        self._report(moves)
        if claimed := [move for move in moves if move.claims]:
            self._send(claimed)
            self._confirm()

    def _read(self, slots: list[Slot]) -> None:
        for slot, record in zip(slots, self._state.get([it.key for it in slots]), strict=True):
            slot.record = record

    def _claim(self, slots: list[Slot]) -> list[Move]:
        previous = PreviousRuns(self._jobs, self._publisher.transport)
        now, room, made = self.now(), _MOST_TICKS_A_TURN, []
        exclusive = [(it.definition, _cursor_of(it)) for it in slots if _is_exclusive(it)]
        previous.read(
            [(it, cursor) for it, cursor in exclusive if cursor and cursor.next_at <= now]
        )
        while slots:
            moves, now = [], self.now()
            for slot in slots:
                if room <= 0:
                    slot.wake_at = min(slot.wake_at, now)
                elif move := self._decide(slot, now, previous):
                    moves.append(move)
                    room -= len(move.claims)
                else:
                    self._note(slot)
            applied, slots = self._commit(moves)
            made += applied
        return made

    def _decide(self, slot: Slot, now: int, previous: PreviousRuns) -> Move | None:
        definition, timing = slot.definition, slot.definition.rules.timing
        cursor = CURSORS.decode(slot.record)
        if not slot.has_joined and cursor and abs(now - cursor.seen_at) > records.FORGOTTEN_AFTER:
            cursor = None
        is_missing = cursor is None
        if cursor is None:  # It is new, unless the store has lost it since this worker looked.
            new = Cursor(definition.digest, now, now, timing.next_after(now))
            cursor = CURSORS.decode(slot.last_seen) or new
        move = Move(slot, cursor, stores_definition=is_missing)
        if cursor.digest != definition.digest:
            if slot.has_joined and not is_missing and abs(now - cursor.seen_at) < records.HELD_FOR:
                return None
            # The new times count from when the old ones were last attended to.
            attended = min(cursor.seen_at, cursor.next_at - 1, now)
            cursor.digest, cursor.done_until = definition.digest, max(cursor.done_until, attended)
            cursor.next_at, move.stores_definition = timing.next_after(cursor.done_until), True
        elif not cursor.claims and (
            not slot.has_joined or now - cursor.stored_at > _STORE_DEFINITION_EVERY
        ):
            move.stores_definition = True  # Its fields may be encrypted with a newer key.
            cursor.next_at = timing.next_after(cursor.done_until)  # A zone's rules may change.
        if expired := [claim for claim in cursor.claims if claim.until <= now]:
            for claim in expired:
                claim.until = now + CLAIM_FOR
            move.claims, cursor.is_stalled = expired, True
        elif cursor.next_at <= now and not cursor.is_stalled:
            self._advance(move, now, previous)
        elif not move.stores_definition and abs(now - cursor.seen_at) < _RENEW_AFTER:
            return None
        cursor.seen_at = now
        if move.stores_definition:
            cursor.stored_at = now
        return move

    def _advance(self, move: Move, now: int, previous: PreviousRuns) -> None:
        definition, cursor = move.slot.definition, move.cursor
        due = due_ticks(definition.rules, cursor.next_at, now, self._started_at)
        ticks, move.missed_since = due.ticks, due.missed_since
        if ticks and not definition.rules.overlap:
            move.is_overlapping = previous.is_unfinished(definition, cursor, now)
            ticks = [] if move.is_overlapping else ticks[-1:]
        created_at = int(self._jobs.now() * 1000)
        move.claims = [Claim(tick, created_at, now + CLAIM_FOR) for tick in ticks]
        cursor.claims += move.claims
        cursor.done_until, cursor.next_at = now, definition.rules.timing.next_after(now)

    def _commit(self, moves: list[Move]) -> tuple[list[Move], list[Slot]]:
        """The moves that were made, and the slots whose cursors had changed."""
        groups = []
        for move in moves:
            slot = move.slot
            group = [Put(slot.key, CURSORS.encode(move.cursor), TTL, version_of(slot.record))]
            if move.stores_definition:
                key, value = records.definition_key(slot.definition), slot.definition
                group.append(Put(key, DEFINITIONS.encode(value), TTL + 2 * 86_400))
            groups.append(group)
        made, conflicts = [], []
        # A write that a power cut undoes can only cause a repeat, which has the same id.
        outcomes = self._state.commit(groups, durable=False) if groups else []
        for move, outcome in zip(moves, outcomes, strict=True):
            move.slot.record = outcome.records[0]
            if outcome.applied:
                made.append(move)
                self._note(move.slot)
            else:
                conflicts.append(move.slot)
        return made, conflicts

    def _note(self, slot: Slot) -> None:
        cursor, slot.last_seen = CURSORS.decode(slot.record), slot.record
        assert cursor
        slot.has_joined = True
        if cursor.digest != slot.definition.digest:
            slot.wake_at = cursor.seen_at + records.HELD_FOR
            return
        times = [claim.until for claim in cursor.claims]
        slot.wake_at = min(times if cursor.is_stalled else [*times, cursor.next_at])

    def _send(self, moves: list[Move]) -> None:
        # From the store, since each worker's own copy has other ciphertext.
        stored = self._state.get([records.definition_key(it.slot.definition) for it in moves])
        if self.now() >= min(claim.until for move in moves for claim in move.claims):
            self._drop_sent(moves)
        by_queue: dict[str, list[tuple[Move, list[Outgoing]]]] = defaultdict(list)
        for move, record in zip(moves, stored, strict=True):
            definition = DEFINITIONS.decode(record) or move.slot.definition
            try:
                by_queue[definition.queue].append((move, self._encode(definition, move.claims)))
            except Exception as error:  # The app's middleware runs here.
                self._note_failure([move], error)
        for encoded in by_queue.values():
            try:
                if messages := [message for _, each in encoded for message in each]:
                    self._publisher.send_now(messages)
                self._unconfirmed += [(move.slot, move.claims, True) for move, _ in encoded]
            except Exception as error:
                self._note_failure([move for move, _ in encoded], error)

    def _drop_sent(self, moves: list[Move]) -> None:
        """For a worker that was held up for so long that another may have sent its ticks."""
        self._read([move.slot for move in moves])
        for move in moves:
            if cursor := _cursor_of(move.slot):
                unsent = {claim.tick for claim in cursor.claims}
                move.claims = [claim for claim in move.claims if claim.tick in unsent]

    def _encode(self, definition: Definition, claims: list[Claim]) -> list[Outgoing]:
        messages = []
        for claim in claims:
            run_id = id_of(definition, claim.tick)
            messages += messages_of(
                definition, self._publisher, run_id, claim.tick, claim.created_at
            )
        return messages

    def _note_failure(self, moves: list[Move], error: Exception) -> None:
        self.send_error = error
        self._unconfirmed += [(move.slot, move.claims, False) for move in moves]
        if abs(self.now() - self._warned_at) > _WARN_EVERY:
            self._warned_at = self.now()
            log.error(
                "schedule %r could not be published, and will be tried again: %s",
                moves[0].slot.definition.name,
                error,
                exc_info=None if isinstance(error, BabelQueueError) else error,
            )

    def _confirm(self) -> None:
        """Take the ticks that were sent off their lists, and have the others tried again soon."""
        while self._unconfirmed:
            now = self.now()
            moves = [
                Move(slot, _after_send(slot.definition, cursor, claims, is_sent, now))
                for slot, claims, is_sent in self._unconfirmed
                if (cursor := _cursor_of(slot))
            ]
            conflicts = set(self._commit(moves)[1])
            self._unconfirmed = [each for each in self._unconfirmed if each[0] in conflicts]

    def _report(self, moves: list[Move]) -> None:
        for move in moves:
            definition = move.slot.definition
            if move.is_overlapping:
                log.info("schedule %r skips a tick: its last run is unfinished", definition.name)
            elif move.missed_since:
                log.warning(
                    "schedule %r missed ticks from %s on, and publishes %d now (missed=%r)",
                    definition.name,
                    f"{datetime.fromtimestamp(move.missed_since / 1000, UTC):%F %T} UTC",
                    len(move.claims),
                    definition.rules.missed,
                )


def _after_send(
    definition: Definition, cursor: Cursor, claims: list[Claim], is_sent: bool, now: int
) -> Cursor:
    ticks = {claim.tick for claim in claims}
    if is_sent:
        cursor.claims = [claim for claim in cursor.claims if claim.tick not in ticks]
        if (latest := max(ticks, default=0)) > cursor.last_tick:
            cursor.last_tick, cursor.last_sent_at = latest, now
            cursor.last_id = id_of(definition, latest)
    for claim in cursor.claims:
        if claim.tick in ticks:
            claim.until, cursor.is_stalled = now + _RETRY_SEND_AFTER, True
    cursor.is_stalled &= bool(cursor.claims)
    return cursor


def _cursor_of(slot: Slot) -> Cursor | None:
    return CURSORS.decode(slot.record)


def _is_exclusive(slot: Slot) -> bool:
    return not slot.definition.rules.overlap
