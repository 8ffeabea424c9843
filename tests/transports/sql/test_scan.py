import json


def numbers(app):
    with app.transport.admin.scan(app.queue) as scan:
        return [json.loads(each.body)["data"]["n"] for batch in scan for each in batch]


def test_a_scan_goes_by_priority_and_leaves_out_what_is_not_ready(app):
    for n, options in enumerate([{}, {"priority": 5}, {"delay": 60}, {"priority": 9}]):
        app.publish("urn:a", {"n": n}, **options)
    held = app.transport.pop(app.queue)
    assert numbers(app) == [1, 0]
    assert app.transport.admin.purge(app.queue) == 3
    assert app.stats().in_flight == 1
    app.transport.ack(held)


def test_removing_a_message_lets_the_next_with_its_key_go(app):
    app.publish_many("urn:a", [{"n": 0}, {"n": 1}], key="k")
    assert numbers(app) == [0, 1]
    with app.transport.admin.scan(app.queue) as scan:
        scan.remove(next(iter(scan))[:1])
    assert json.loads(app.transport.pop(app.queue).body)["data"] == {"n": 1}
