"""Rewrites a received envelope from its bytes, so that nothing but the named members changes."""

import msgspec
from msgspec import Raw

from babelqueue.envelope import rules
from babelqueue.envelope.expiry import expiry_of, without_expiry
from babelqueue.envelope.members import Member, join, split
from babelqueue.envelope.reading import identity

_skim = msgspec.json.Decoder(dict[str, Raw]).decode


def reemit(
    body: bytes, attempts: int, *, dead_letter: str | None = None, keeps_expiry: bool = True
) -> bytes:
    """A valid `body` with new `attempts`. `dead_letter` is JSON to append as that member.

    An earlier `dead_letter` is kept when there is no new one.
    """
    attempts = min(attempts, rules.INT64_MAX)
    if (usual := _usual_members(body, keeps_expiry)) is not None:
        usual["attempts"] = Raw(b"%d" % attempts)
        if dead_letter is not None:
            usual.pop("dead_letter", None)
            usual["dead_letter"] = Raw(dead_letter)
        return msgspec.json.encode(usual)
    members = _normalised(body)
    members["attempts"] = _member("attempts", str(attempts))
    if not keeps_expiry and (meta := members.get("meta")) and expiry_of(meta.value) is not None:
        meta.written_value = without_expiry(meta.written_value)
    if dead_letter is not None:
        members.pop("dead_letter", None)
        members["dead_letter"] = _member("dead_letter", dead_letter)
    return join(members.values()).encode()


def _usual_members(body: bytes, keeps_expiry: bool) -> dict[str, Raw] | None:
    """The members as written, if msgspec would write them back the same and none needs editing."""
    try:
        members = _skim(body)
        meta = _skim(members["meta"])
    except (msgspec.DecodeError, ValueError, KeyError):
        return None
    is_usual = (
        "urn" not in members
        and rules.FORBIDDEN.isdisjoint(members)
        and rules.FORBIDDEN_IN_META.isdisjoint(meta)
        and (keeps_expiry or "ext" not in meta)
    )
    return members if is_usual and msgspec.json.encode(members) == body else None


def _normalised(body: bytes) -> dict[str, Member]:
    members = {m.name: m for m in split(body.decode()) if m.name not in rules.FORBIDDEN}
    alias = members.pop("urn", None)
    if alias and not ("job" in members and identity({"job": members["job"].value})):
        members.pop("job", None)
        members = {"job": _member("job", alias.written_value), **members}
    meta = members.get("meta")
    if meta and meta.value and not rules.FORBIDDEN_IN_META.isdisjoint(meta.value):
        kept = (m for m in split(meta.written_value) if m.name not in rules.FORBIDDEN_IN_META)
        meta.written_value = join(kept)
    return members


def _member(name: str, written_value: str) -> Member:
    return Member(name, f'"{name}"', written_value)
