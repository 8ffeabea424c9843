"""What the tests run in other processes: `programs.py NAME OPTIONS_AS_JSON`."""

import itertools
import json
import os
import signal
import sys
import threading
import time

from babelqueue import BabelQueue

URN = "urn:test:job"


def note(event, value):
    with open(f"{event}.journal", "a") as journal:
        journal.write(json.dumps(value) + "\n")


def handle(data):
    note("started", data["n"])
    note("times", time.time())
    if data.get("kills"):
        os.kill(os.getpid(), signal.SIGKILL)
    while data.get("gated") and not os.path.exists("gate"):
        time.sleep(0.02)
    if data.get("fails"):
        raise RuntimeError("the handler failed")
    note("finished", data["n"])


def work(app):
    app.register(URN, handle)
    app.run()


def work_at_most_once(app):
    app.register(URN, handle, delivery="at-most-once")
    app.run()


def finish_only_the_first(app):
    runs = itertools.count()

    def handle_or_hang(data):
        if next(runs):
            note("started", data["n"])
            threading.Event().wait()
        handle(data | {"gated": True})

    app.register(URN, handle_or_hang)
    app.run()


def publish_and_vanish(app):
    for n in range(35):
        app.publish(URN, {"n": n})
    app.publish_many(URN, ({"n": n} for n in range(35, 70)))
    os._exit(0)


def publish_around_a_fork(app):
    app.publish(URN, {"n": 0})
    child = os.fork()
    for n in range(1, 101) if child else range(101, 201):
        app.publish(URN, {"n": n})
    if not child:
        app.close()
        return
    assert os.waitpid(child, 0)[1] == 0
    app.publish(URN, {"n": 201})


def fork_while_holding(app):
    with app.receive(timeout=30) as message:
        if not (child := os.fork()):
            app.publish(URN, {"n": "child"})
            app.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        message.ack()
    app.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](BabelQueue(**json.loads(sys.argv[2])))
