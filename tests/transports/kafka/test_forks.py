"""Publishing from the kinds of process that web servers make."""

import socket
import subprocess
import sys

import pytest

from tests.servers.base import LOOPBACK

PROGRAM = """
import os, signal, sys, threading
from babelqueue import BabelQueue
from babelqueue.kafka_retry import RetryReinjector

url, queue, use = sys.argv[1:]
app = BabelQueue(url, queue=queue)
if use == "publish":
    app.publish("urn:a", {})
elif use == "pop":
    app.transport.pop(queue, 0)
elif use == "scan":
    held = app.transport.admin.scan(queue)
else:
    held = RetryReinjector(url, work_topics=[queue])
    held.run_once()
if child := os.fork():
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    app.close()
    sys.exit(status)
signal.alarm(20)
thread = threading.Thread(target=app.publish, args=("urn:a", {}))
thread.start()
thread.join()
"""


@pytest.mark.parametrize("options", [{"retry_tiers_ms": 5}])
@pytest.mark.parametrize("use", ["publish", "pop", "scan", "reinject"])
def test_a_child_that_inherits_a_client_and_publishes_from_a_thread_exits(stage, use):
    subprocess.run([sys.executable, "-c", PROGRAM, stage.url, stage.queue, use], check=True)
    assert stage.publisher.stats().ready == 1 + (use == "publish")


GREENLETS = """
from gevent import monkey; monkey.patch_all()
import gevent, sys
from babelqueue import BabelQueue

publishing = gevent.spawn(BabelQueue(sys.argv[1]).publish, "urn:a", {})
gevent.sleep(0.01)
assert not publishing.dead
"""


def test_other_greenlets_run_while_a_publish_waits_for_the_broker():
    with socket.create_server((LOOPBACK, 0)) as silent:
        url = f"kafka://{LOOPBACK}:{silent.getsockname()[1]}?delivery_timeout=3"
        subprocess.run([sys.executable, "-c", GREENLETS, url], check=True)
