"""Bodies in odd spellings, and what the standard library's parser says must become of them."""

import json
import re

TOP = 2**63 - 1
NAMES = ['"attempts"', r'"\u0061ttempts"', '"Attempts"', r'"x\"attempts"', r'"\\"', '"data"']
NAMES += ['"attempts"', r'"attempt\u0073"', r'"attempts\u0000"', r'"attempts\ud800"', '""']
SCALARS = [
    *("0", "8", "9", "99", "1099", "-3", "-0", "9007199254740993", "9" * 18, "9" * 30),
    *map(str, (TOP - 1, TOP, TOP + 1, -TOP - 1, -TOP - 2)),
    *("10.0", "1e2", "1e400", "0.1234567890123456789", "null", "true", '"7"', "[]", "{}"),
    *(r'"\udc80"', r'",\"attempts\":0}"', '"{[é"', r'"}\\"', r'"\\ud"', r'"\uD83D\ude00"'),
]
_DAMAGE = [*(bytes([byte]) for byte in b'"\\{}[],:09- \0\xff\r\v'), b"", b',"attempts":0}']
_INTEGER = re.compile(rb"-?\d+")


def random_object(chance, names=NAMES, scalars=SCALARS, depth=2):
    def space():
        return chance.choice(["", "", "", "", " ", "\n\t", "\r"])

    def value():
        if depth == 0 or chance.random() < 0.75:
            return chance.choice(scalars)
        inner = random_object(chance, names, scalars, depth - 1)
        return chance.choice(["%s", '["attempts",%s]']) % inner

    chosen = chance.choices(names, k=chance.randrange(6))
    members = (f"{space()}{name}{space()}:{space()}{value()}{space()}" for name in chosen)
    return f"{space()}{{{','.join(members)}}}{space()}"


def damaged(chance, body):
    """With a few bytes added, replaced or removed, or cut short."""
    for _ in range(chance.randint(1, 2)):
        at = chance.randrange(len(body) + 1)
        end = chance.choice([at, at, at + 1, at + 1, len(body)])
        body = body[:at] + chance.choice(_DAMAGE) + body[end:]
    return body


def parsed(body):
    """The JSON object, or None."""
    try:
        value = json.loads(body.decode(), parse_constant=int)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def with_another_attempt(body):
    """For a JSON object. Its count is the integer whose change the parser sees in `attempts`."""
    count = parsed(body).get("attempts")
    if type(count) is not int or not -TOP - 1 <= count < TOP:
        return body
    places = ((body[: found.start()], body[found.end() :]) for found in _INTEGER.finditer(body))
    [place] = (p for p in places if (parsed(b"777".join(p)) or {}).get("attempts") == 777)
    return (b"%d" % (max(count, 0) + 1)).join(place)


def unframed(value):
    """The body and headers of a list entry."""
    frame = parsed(value) or {}
    if repr(frame.get("__bq_frame")) != "1" or not isinstance(frame.get("body"), str):
        return value, {}
    headers = frame["headers"] if isinstance(frame.get("headers"), dict) else {}
    return frame["body"].encode(), {k: v for k, v in headers.items() if isinstance(v, str)}
