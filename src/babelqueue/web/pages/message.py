"""One message, and its job's status if it is tracked."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from babelqueue.admin import browsing, jobs
from babelqueue.admin.reading import split_ref
from babelqueue.core.messages import REASON_HEADER
from babelqueue.envelope.members import split
from babelqueue.envelope.reading import Envelope, read
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError
from babelqueue.web.context import Context, View
from babelqueue.web.formatting import MAX_SHOWN_CHARACTERS, json_tokens

_MAX_TOKENS = 5_000
_HIDDEN = "(hidden)"


@dataclass(frozen=True)
class Code:
    tokens: list[tuple[str, str]]
    is_cut: bool

    @classmethod
    def of_json(cls, text: str) -> "Code":
        tokens = list(json_tokens(text[:MAX_SHOWN_CHARACTERS]))
        # A page with a great many coloured tokens is slow to render and to refresh.
        rest = "".join(token for _, token in tokens[_MAX_TOKENS:])
        return cls([*tokens[:_MAX_TOKENS], ("", rest)], len(text) > MAX_SHOWN_CHARACTERS)

    @classmethod
    def of_text(cls, text: str) -> "Code":
        return cls([("", text[:MAX_SHOWN_CHARACTERS])], len(text) > MAX_SHOWN_CHARACTERS)


def show(context: Context) -> View:
    query = context.request.query
    name, ref, id = query.require("queue"), query.get("ref"), query.get("id")
    app = context.app_for(context.known_queue(name))
    cost = context.unasked_cost("dead" if ref and split_ref(ref)[0] else "ready")

    def load() -> dict[str, Any]:
        message = None
        if ref:
            with suppress(MessageNotFoundError):
                message = browsing.get(app, name, ref, use_attempts=context.has_asked_to_look)
        if id and not message and app.transport.browser:
            message = browsing.find_near_front(app, name, id)
        return _parts_of(message, context.hide_payloads) if message else {}

    values = {
        "queue": name,
        "id": id,
        "cost": cost if ref else None,
        "message": None,
        "subscriber": None,
    }
    if not cost:
        values |= context.cache.read(("message", name, ref, id), load).value(context.patience)
    found: Any = values["message"]
    values["id"] = id = found.id if found else id
    status = _status_of(context, name, id, values["subscriber"]) if id else None
    return View("message.html", values | {"status": status})


def for_display(message: browsing.Details, hide_payloads: bool) -> browsing.Details:
    """Without its body. An error's text often quotes the payload, so it is hidden with it."""
    if not hide_payloads:
        return replace(message, body=b"")
    headers = {name: it for name, it in message.headers.items() if name != REASON_HEADER}
    error = message.exception or (message.error and _HIDDEN)
    return replace(message, body=b"", error=error, traceback="", headers=headers)


def payload_of(message: browsing.Details) -> str:
    """As it was written. Of poison, the whole body."""
    text = message.body.decode(errors="backslashreplace")
    return _members_of(text).get("data", text) if message.is_readable else text


def _status_of(
    context: Context, queue: str, id: str, subscriber: str | None
) -> jobs.JobStatus | None:
    def load() -> jobs.JobStatus | None:
        with suppress(ConfigurationError):  # No tracked job has such an id.
            return jobs.undecrypted_status(context.app, id, subscriber)
        return None

    status = context.from_store(("status", id, subscriber), load)()
    return status if status and status.state != "unknown" and status.queue == queue else None


def _parts_of(message: browsing.Details, hide_payloads: bool) -> dict[str, Any]:
    text = message.body.decode(errors="backslashreplace")
    members = _members_of(text) if message.is_readable else {}
    envelope = read(message.body, empty_array_as_object=True)
    subscriber = envelope.meta.get("subscriber") if isinstance(envelope, Envelope) else None
    return {
        "subscriber": subscriber if isinstance(subscriber, str) else None,
        "message": for_display(message, hide_payloads),
        "size": len(message.body),
        "meta": Code.of_json(members["meta"]) if "meta" in members else None,
        "payload": Code.of_json(members.get("data", "")) if members and not hide_payloads else None,
        "body": None if hide_payloads else Code.of_text(text),
    }


def _members_of(text: str) -> dict[str, str]:
    try:
        return {member.name: member.written_value for member in split(text)}
    except (ValueError, RecursionError):
        return {}
