"""What each process did with jobs."""

from collections import defaultdict

import msgspec

from chaos.jobs.workload import Kind, task_of
from chaos.ledger import Entry, Ledger


class Published(Entry):
    """A task's publishes have all been confirmed. `id` is a tracked job's or a batch's."""

    number: int
    id: str = ""


class Cancelling(Entry):
    id: str


class Cancelled(Entry):
    """`cancel` has returned."""

    id: str
    answer: bool


class Accepted(Entry):
    """A producer has finished a task."""

    number: int


class Sending(Entry):
    """A worker is about to publish a tick."""

    process: str
    schedule: str
    tick: int


class Started(Entry):
    entered_at: float
    """Before the worker let it start, which therefore happened between this and `at`."""
    process: str
    run: str
    kind: Kind
    id: str
    number: int
    """For a tick, when it was due."""
    part: str
    attempt: int
    batch: str = ""
    counts: tuple[int, ...] = ()
    """For a batch's `then`: how many succeeded, failed and were cancelled."""


class Ended(Entry):
    run: str
    has_returned: bool


class Seen(Entry):
    """A tracked job's state was found to have changed."""

    id: str
    state: str


class JobLedger(Ledger):
    decoder = msgspec.json.Decoder(
        Published | Cancelling | Cancelled | Accepted | Sending | Started | Ended | Seen
    )

    def __init__(self, directory, process="*"):
        super().__init__(directory, process)
        self.published, self.sendings = [], []
        self.cancelling, self.cancelled, self.ends = {}, {}, {}
        self.seen = defaultdict(list)
        self._work_done = 0

    def progress(self):
        """Ticks do not count, since they never end."""
        return len(self.accepted), self._work_done

    def catch_up(self):
        before = self.progress()
        super().catch_up()
        return self.progress() != before

    def add(self, entry):
        match entry:
            case Started():
                self.runs.append(entry)
                if entry.kind is not Kind.TICK:
                    self.handled.add(entry.number)
                    self._work_done += 1
            case Ended():
                self.ends[entry.run] = entry
            case Published():
                self.published.append(entry)
            case Accepted():
                self.accepted.add(entry.number)
                if task_of(entry.number)[1].startswith("cancelled"):  # It may never start.
                    self.handled.add(entry.number)
            case Cancelling():
                self.cancelling.setdefault(entry.id, entry)
            case Cancelled():
                self.cancelled[entry.id] = entry
            case Sending():
                self.sendings.append(entry)
            case Seen():
                self.seen[entry.id].append(entry)

    def runs_by(self, kind, key):
        """The runs of a kind, earliest first, grouped by what `key` gives for each."""
        grouped = defaultdict(list)
        for run in sorted((it for it in self.runs if it.kind is kind), key=lambda run: run.at):
            grouped[key(run)].append(run)
        return grouped

    def has_returned(self, run):
        return run.run in self.ends and self.ends[run.run].has_returned
