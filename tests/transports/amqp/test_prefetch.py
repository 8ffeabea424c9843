from tests.contract.stage import URN


def test_forty_busy_queues_share_one_prefetch(stage):
    app, queues, held = stage.app(concurrency=4), [f"{stage.queue}-{n}" for n in range(40)], []
    for queue in queues:
        stage.callback(stage.broker.delete_queue, queue)
        app.publish_many(URN, [{}] * 300, queue=queue)
    consumers, open_consumer = [], stage.transport.open

    def open_and_note(queue):
        consumers.append(consumer := open_consumer(queue))
        return consumer

    @app.handler(URN)
    def count_unacknowledged(data):
        unacknowledged = [each._subscription._unacked for each in consumers]
        held.append(
            sum(map(len, unacknowledged))
        )  # In one call, so no other thread runs meanwhile.

    stage.transport.open = open_and_note
    assert app.run(queues, max_messages=10_000, timeout=30) == 10_000
    assert 4 < max(held) <= 4 + 1_000
