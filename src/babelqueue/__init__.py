"""Exchange jobs with services in any language, over the broker you already run."""

from importlib import import_module

__version__ = "0.1.0"

# Each name loads on first use, so that a program pays only for what it touches.
# `__init__.pyi` says the same to type checkers.
_EXPORTS = {
    "app": ["BabelQueue", "Stats"],
    "codec": ["SCHEMA_VERSION", "SOURCE_LANG", "EnvelopeCodec", "HasTraceId", "PolyglotMessage"],
    "exceptions": [
        "BabelQueueError",
        "DecryptError",
        "JobCancelled",
        "JobFailed",
        "QueueFull",
        "Reject",
        "ResultUnavailable",
        "Retry",
        "Snooze",
        "UnknownUrnError",
    ],
    "gdpr": ["Cipher", "protect", "unprotect"],
    "idempotency": ["IdempotencyStore", "InMemoryStore"],
    "outbox": [
        "InMemoryOutboxStore",
        "Outbox",
        "OutboxRecord",
        "OutboxRelay",
        "OutboxRelayResult",
        "OutboxStore",
    ],
    "replay": ["HEADER_REPLAY_BYPASS", "bypass_external_effects", "is_replay"],
    "retries": ["RetriesExhausted", "durable_retry"],
    "transports.base": ["Transport"],
    "core.messages": ["ReceivedMessage"],
    "transports.sqlite": ["InMemoryTransport", "SqliteTransport"],
    "core.hooks": ["Event", "NewMessage"],
    "core.limits": ["ConcurrencyLimit", "RateLimit"],
    "jobs.job": ["Job"],
    "jobs.router": ["Router"],
    "jobs.current": ["CurrentJob", "current_job"],
    "jobs.tracking.handle": ["JobHandle"],
    "jobs.tracking.records": ["JobStatus", "Progress"],
    "jobs.batches.batch": ["Batch", "BatchHandle"],
    "jobs.batches.records": ["BatchStatus"],
    "worker.receiving": ["Message"],
    "core.context": ["headers_from_context"],
    "worker.settings": ["UnknownUrnStrategy"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    if not name.startswith("_") and import_module("importlib.util").find_spec(f".{name}", __name__):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
