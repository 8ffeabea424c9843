"""Help for tests. `babelqueue.testing.contract` checks a transport, and needs pytest."""

from babelqueue.testing.clock import ScheduleClock
from babelqueue.testing.draining import adrain, drain
from babelqueue.testing.isolating import isolate
from babelqueue.testing.recording import Published, Recording, record

__all__ = ["Published", "Recording", "ScheduleClock", "adrain", "drain", "isolate", "record"]
