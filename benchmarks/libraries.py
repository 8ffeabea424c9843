"""The libraries that are measured, each with its driver and its packages."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.drivers import jobs, postgres_queues, sdks, sqlite_queues, task_queues
from benchmarks.drivers.base import Driver
from benchmarks.peers import PEERS, ROOT, peer_python


@dataclass(frozen=True)
class Library:
    name: str
    driver: type[Driver]
    packages: tuple[str, ...] = ()
    """What to install in a peer's own environment. Empty for this SDK, which is installed here."""

    def python(self) -> Path:
        return peer_python(self.packages) if self.packages else Path(sys.executable)


OURS = Library("ours", sdks.Ours)
OURS_ASYNC = Library("ours", sdks.OursAsync)
RELEASED = Library(
    "0.1.0", sdks.Released, (f"git+{ROOT.as_uri()}@ee78b1c", "babelqueue[redis,amqp,kafka,sqs]")
)
SDK = Library("babelqueue 1.24.0", sdks.PublishedSdk, PEERS)
LOCALQUEUE = Library("localqueue 1.4.1", sqlite_queues.LocalQueue, PEERS)
HUEY = Library("Huey 3.6.1", sqlite_queues.Huey, ("huey==3.6.1",))
CELERY = Library("Celery 5.7.0", task_queues.Celery, ("celery[redis,gevent]==5.7.0", "hiredis"))
DRAMATIQ = Library(
    "Dramatiq 2.2.1", task_queues.Dramatiq, ("dramatiq[rabbitmq,redis]==2.2.1", "hiredis")
)
_ON_POSTGRES = ("psycopg[binary]", "uvloop")
PGQUEUER = Library(
    "PgQueuer 1.6.0",
    postgres_queues.PgQueuer,
    ("pgqueuer[asyncpg]==1.6.0", "orjson", *_ON_POSTGRES),
)
AWA = Library("awa 0.6.9", postgres_queues.Awa, ("awa-pg==0.6.9", *_ON_POSTGRES))
PROCRASTINATE = Library(
    "Procrastinate 3.10.0", postgres_queues.Procrastinate, ("procrastinate==3.10.0", *_ON_POSTGRES)
)
BULLMQ = Library("BullMQ 2.25.4", jobs.BullMq, ("bullmq==2.25.4", "hiredis", "uvloop"))
TASKIQ = Library(
    "Taskiq 0.13.0",
    task_queues.Taskiq,
    ("taskiq[orjson,uv]==0.13.0", "taskiq-redis==1.2.4", "hiredis"),
)
