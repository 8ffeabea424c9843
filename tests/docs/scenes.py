"""What a page takes for granted: the files and messages that its reader has already."""

import json
from pathlib import Path

from babelqueue import BabelQueue, EnvelopeCodec
from tests.docs.pages import ROOT
from tests.docs.shell import WAITING_ORDER

CREATED = "urn:shop:orders:created"

_SHOP = f"""
from babelqueue import BabelQueue

app = BabelQueue()
app.register("{CREATED}", lambda data: print(data))
"""

_MANAGE = """
from django.conf import settings
from django.core.management import execute_from_command_line
from settings import BABELQUEUE, INSTALLED_APPS

settings.configure(INSTALLED_APPS=[*INSTALLED_APPS, "shop"], BABELQUEUE=BABELQUEUE)
execute_from_command_line()
"""


def a_clone(server_url):
    Path("babelqueue").symlink_to(ROOT)


def the_examples(server_url):
    Path("examples").symlink_to(ROOT / "examples")


def a_shop(server_url):
    Path("shop.py").write_text(_SHOP)


def a_shop_after_a_bad_night(server_url):
    def time_out(data):
        raise TimeoutError("the bank did not answer")

    a_shop(server_url)
    with BabelQueue(max_attempts=1) as app:
        app.register(CREATED, time_out)
        app.publish_many(CREATED, [{"order_id": n} for n in range(12)])
        app.transport.publish("default", f'{{"job":"{CREATED}","data":[]}}')
        app.run(max_messages=13, handle_signals=False)


def orders_in_files(server_url):
    orders = [{"order_id": 8}, {"order_id": 9}]
    Path("orders.jsonl").write_text("\n".join(map(json.dumps, orders)))
    Path("export.json").write_text(json.dumps({"orders": orders}))
    Path("envelopes.jsonl").write_text(EnvelopeCodec.encode(EnvelopeCodec.make(CREATED, orders[0])))
    Path("resize").write_text("#!/bin/sh\n")
    Path("resize").chmod(0o700)


def an_order_for_celery(server_url):
    _leave_an_order(server_url("redis"), "from-other-services")


def a_django_project(server_url):
    Path("manage.py").write_text(_MANAGE)
    _leave_an_order("sqlite:///jobs.db", "orders")


def _leave_an_order(url, queue):
    with BabelQueue(url, queue=queue) as app:
        app.publish(CREATED, {"order_id": WAITING_ORDER})


SCENES = {
    "README.md": a_clone,
    "tutorial.md": a_clone,
    "compatibility.md": the_examples,
    "workers.md": a_shop,
    "operations.md": a_shop_after_a_bad_night,
    "cli.md": orders_in_files,
    "celery.md": an_order_for_celery,
    "django.md": a_django_project,
}
