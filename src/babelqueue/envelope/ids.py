"""Random UUIDs, made in bulk: `str(uuid.uuid4())` costs more than encoding a whole envelope."""

import os

_BATCH = 256
_WIDTH = 37
"""The length of one UUID and the space after it."""
_TO_VARIANT = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)
_spare: list[str] = []


def new_id() -> str:
    while True:
        try:
            return _spare.pop()
        except IndexError:
            _spare.extend(_make_batch())


def _make_batch() -> list[str]:
    digits = bytearray(os.urandom(_BATCH * _WIDTH // 2).hex(), "ascii")
    for position in (8, 13, 18, 23):
        digits[position::_WIDTH] = b"-" * _BATCH
    digits[14::_WIDTH] = b"4" * _BATCH
    digits[19::_WIDTH] = digits[19::_WIDTH].translate(_TO_VARIANT)
    digits[36::_WIDTH] = b" " * _BATCH
    return digits.decode().split()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare.clear)
