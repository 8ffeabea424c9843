from babelqueue.admin import jobs


def test_batches_are_listed_by_page_and_cancelled(app):
    ids = set()
    for _ in range(3):
        with app.batch() as batch:
            batch.add("urn:x", {})
        ids.add(batch.id)
    first, cursor = jobs.list_batches(app, limit=2)
    rest, end = jobs.list_batches(app, cursor, limit=2)
    assert ({it.id for it in first + rest}, len(first), end) == (ids, 2, None)
    assert jobs.cancel_batch(app, batch.id)
    assert jobs.batch_status(app, batch.id).is_cancelled
    assert not jobs.cancel_batch(app, "unknown")
