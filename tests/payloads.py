"""Sends one payload, as another language might write it, through a real worker."""

import json

URN = "urn:test:order"
SECRET = "s3cr3t-4111"


def body_of(data):
    written = data if isinstance(data, str) else json.dumps(data)
    meta = '{"id":"1","queue":"default","lang":"go","schema_version":1,"created_at":1}'
    return f'{{"job":"{URN}","trace_id":"t","data":{written},"meta":{meta},"attempts":0}}'


def ignore(data):
    pass


def drain(app):
    """Handle what is queued, and return the dead letter, if there is one."""
    app.register("urn:unused", ignore)
    app.run(burst=True, timeout=0)
    dead = app.transport.pop("default.dlq", timeout=0)
    return dead and json.loads(dead.body)


def deliver(app, handler, data, **options):
    app.register(URN, handler, replace=True, **options)
    app.transport.publish("default", body_of(data))
    return drain(app)


def received(app, kind, data, wrap=lambda handler: handler):
    """What a handler annotated with `kind` gets for `data`."""
    got = []

    def handler(payload: kind):
        got.append(payload)

    assert deliver(app, wrap(handler), data) is None
    return got[0]
