import threading
import time

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.outbox import in_worker
from tests.outbox.tools import URN
from tests.support import wait_until


@pytest.mark.parametrize("shop", ["sqlite", "postgresql"], indirect=True)
def test_a_worker_relays_old_and_new_rows(shop):
    handled = []
    url = shop.url.replace("://", "+driver://")
    with BabelQueue("memory://", outbox=url) as app, shop.connect() as db:

        def publish(n):
            app.publish(URN, {"n": n}, connection=db)
            db.commit()

        @app.handler(URN)
        def handle(data):
            handled.append(data["n"])
            if data["n"] == 2:
                app.stop()

        publish(0)
        assert app.run(burst=True, timeout=0.01) == 1
        worker = threading.Thread(target=app.run, kwargs={"handle_signals": False})
        worker.start()
        publish(1)
        wait_until(lambda: 1 in handled)
        publish(2)
        worker.join()
    assert handled == [0, 1, 2]


@pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
def test_a_burst_with_an_async_handler_waits_for_a_slow_relay(shop, monkeypatch):
    async def handle(data):
        pass

    run_once = in_worker.OutboxRelay.run_once
    monkeypatch.setattr(
        in_worker.OutboxRelay, "run_once", lambda relay: time.sleep(0.2) or run_once(relay)
    )
    with BabelQueue("memory://", outbox=shop.url) as app:
        app.register(URN, handle)
        with shop.connect() as db, db:
            app.publish(URN, {}, connection=db)
        assert app.run(burst=True, timeout=0.01) == 1


@pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
def test_a_worker_outlasts_a_database_that_is_not_there_yet(shop, caplog, monkeypatch):
    monkeypatch.setattr(in_worker, "RETRY_INTERVAL", 0.01)
    with BabelQueue("memory://", outbox=shop.url) as app:
        app.register(URN, lambda data: app.stop())
        worker = threading.Thread(target=app.run, kwargs={"handle_signals": False})
        worker.start()
        wait_until(lambda: "does not exist" in caplog.text)
        with shop.connect() as db, db:
            app.publish(URN, {}, connection=db)
        worker.join()
    assert caplog.text.count("does not exist") == 1


@pytest.mark.parametrize(
    ("shop", "driver", "options"),
    [("sqlite", "aiosqlite", "timeout=3"), ("postgresql", "asyncpg", "ssl=disable")],
    indirect=["shop"],
)
def test_the_url_may_have_the_options_of_sqlalchemys_driver(shop, driver, options):
    url = f"{shop.url.replace('://', f'+{driver}://')}?{options}"
    with BabelQueue("memory://", outbox=url) as app:
        app.register(URN, lambda data: None)
        with shop.connect() as db:
            app.publish(URN, {}, connection=db)
            db.commit()
        assert app.run(burst=True, timeout=0.01) == 1


@pytest.mark.parametrize(
    "url", ["mysql://u:secret@db/x", "sqlite://", "postgresql://u:secret@x@db/x", 5]
)
def test_a_wrong_url_is_refused_at_once_and_not_quoted(url):
    with pytest.raises(ConfigurationError) as refusal:
        BabelQueue("memory://", outbox=url)
    assert "secret" not in str(refusal.value)
