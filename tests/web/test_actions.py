import threading

from babelqueue import BabelQueue
from babelqueue.admin import failures
from babelqueue.web import operations
from tests.support import wait_until
from tests.web.support import URN, add_dead


def test_a_deletion_asks_first_and_takes_only_what_it_counted(client, app):
    add_dead(app, "card #N expired", 3)
    add_dead(app, "timed out")
    question = client.act("delete-dead?all=1&error=card")
    assert "Delete 3 dead letters?" in question.text and app.stats().dead == 4
    add_dead(app, "card #N expired", 2)
    assert "Deleted 3 dead letters." in client.confirm(question).text
    assert app.stats().dead == 3


def test_a_confirmation_works_once(client, app):
    add_dead(app, "no", id="same")
    (letter,) = [each.body for each in app.storage.messages("orders.dlq")]
    question = client.act("delete-dead?all=1")
    client.confirm(question)
    app.transport.publish("orders.dlq", letter.decode())
    client.confirm(question)
    assert app.stats().dead == 1


def test_an_empty_selection_touches_nothing(client, app):
    add_dead(app, "no")
    for action in ("delete", "delete-dead", "redrive", "run-now"):
        assert "no message was selected" in client.act(f"{action}?queue=orders").text


def test_another_server_confirms_and_a_third_shows_the_progress(mount, tmp_path, monkeypatch):
    may_end, delete = threading.Event(), failures.delete

    def slow_delete(app, counted, on_progress, on_removed):
        on_progress(2)
        may_end.wait(30)
        return delete(app, counted)

    monkeypatch.setattr(failures, "delete", slow_delete)
    monkeypatch.setattr(operations, "_SAVE_EVERY", 0)
    monkeypatch.setattr("babelqueue.web.actions._WAIT_FOR_END", 0)
    apps = [BabelQueue(f"sqlite:///{tmp_path}/q.db") for _ in range(3)]
    first, second, third = map(mount, apps)
    second.cookies = third.cookies = first.cookies
    add_dead(apps[0], "no", 5)
    (confirmation,) = first.act("delete-dead?all=1").addresses("confirm")
    progress = second.post(confirmation).headers["location"]
    wait_until(lambda: "2 of 5" in third.send("GET", progress).text)
    may_end.set()
    assert "Deleted 5 dead letters." in third.get(progress).text
    for app in apps:
        app.close()


def test_a_message_that_has_moved_on_is_reported(client, app):
    app.register(URN, print)
    app.publish_many(URN, [{}, {}])
    listed = client.get("queue?name=orders").addresses("message")
    refs = [address.split("ref=")[1].split("&")[0] for address in listed]
    question = client.act("delete?queue=orders", ref=refs)
    app.run(max_messages=1, handle_signals=False)
    assert "Deleted 1 message. 1 had already moved on." in client.confirm(question).text


def test_cancelling_one_subscribers_copy_leaves_the_other(mount):
    with BabelQueue("memory://", subscribers={"sales": ["billing", "email"]}) as app:
        id, client = app.publish(URN, {}, queue="sales", track=True), mount(app)
        (cancel,) = client.get(f"message?queue=sales.email&id={id}").addresses("cancel-job")
        client.confirm(client.act(cancel))
        states = [app.job_handle(id, subscriber=it).status().state for it in ("billing", "email")]
        assert states == ["queued", "cancelled"]


def test_a_shared_dead_letter_queue_is_counted_once_and_named_before_a_deletion(mount):
    with BabelQueue("memory://", queue="orders", dead_letter_queue="failed") as app:
        for queue in ("emails", "orders"):
            app.publish(URN, {}, queue=queue)
        add_dead(app, "no", 3, queue="orders")
        client = mount(app)
        assert "Dead3 " in client.get().text
        failures = client.get("failures").text
        assert f"{URN} failed (shared) 3" in failures
        question = client.act("delete-dead?all=1&queue=emails")
        assert "Delete 3 dead letters?" in question.text
        assert "Sharedfailed, so these may have failed on any queue" in question.text


def test_an_action_that_breaks_is_logged_as_failed(client, app, caplog, monkeypatch):
    monkeypatch.setattr(failures, "delete", lambda *_, **__: 1 / 0)
    add_dead(app, "no")
    client.confirm(client.act("delete-dead?all=1"))
    assert "'ada' failed 'Delete 1 dead letter'" in caplog.text
