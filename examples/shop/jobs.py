"""The app that the web server publishes with, and that `babelqueue worker shop.jobs:app` runs."""

from collections.abc import Iterator
from contextvars import ContextVar

from babelqueue import BabelQueue, CurrentJob, NewMessage
from shop import reports, shipping
from shop.database import URL, open_database

app = BabelQueue(URL, lifespan=open_database, concurrency=8)
app.include(shipping.router)
app.include(reports.router)

request_id = ContextVar("request_id", default="none")


@app.on("publishing")
def add_request_id(message: NewMessage) -> None:
    message.headers["request-id"] = request_id.get()


@app.middleware
def with_request_id(job: CurrentJob) -> Iterator[None]:
    """Each job has its own context, so what it publishes carries the same request's id."""
    request_id.set(job.headers.get("request-id", "none"))
    print(f"{job.urn} attempt {job.attempt} for request {request_id.get()!r}", flush=True)
    yield
