"""Parses a payload from the command line, keeping its numbers digit for digit."""

import json
import math
import re
from typing import Any, NoReturn

import msgspec
from msgspec import Raw

from babelqueue.envelope.rules import MAX_DEPTH
from babelqueue.envelope.values import exact_number
from babelqueue.exceptions import InvalidPayloadError

_REMEDY = 'write an object, such as {"order_id": 7}'
_MINUS_ZERO = re.compile(r"-0\s*[,\]}]")
"""The one number that msgspec would write back differently."""


def parse_payload(text: str) -> dict[str, Any]:
    try:
        data = _decode_quickly(text)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return _parse_or_explain(text)
    return _parse_or_explain(text) if _MINUS_ZERO.search(text) else data


def _parse_or_explain(text: str) -> dict[str, Any]:
    try:
        text.encode()
        data = _decode(text)
    except UnicodeEncodeError:
        raise InvalidPayloadError("the data is not UTF-8; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidPayloadError(
            f"the data is not JSON ({error.msg}, character {error.pos + 1}); {_REMEDY}"
        ) from None
    except RecursionError:
        raise InvalidPayloadError(f"the data nests deeper than {MAX_DEPTH} levels") from None
    if not isinstance(data, dict):
        raise InvalidPayloadError(f"the data is not a JSON object; {_REMEDY}")
    return data


def _verbatim(number: str) -> float | Raw:
    if math.isinf(float(number)):
        _refuse("a number too large for a double")
    return exact_number(number)


def _refuse(what: str) -> NoReturn:
    raise InvalidPayloadError(
        f"the data holds {what}, which no consumer reads; send it as a string"
    )


_decode_quickly = msgspec.json.Decoder(dict[str, Any], float_hook=_verbatim).decode
_decode = json.JSONDecoder(
    parse_int=_verbatim, parse_float=_verbatim, parse_constant=_refuse
).decode
