import threading
from concurrent.futures import ThreadPoolExecutor


def test_threads_that_share_a_commit_each_get_their_own_outcome(app):
    start = threading.Barrier(8)

    def publish(_):
        start.wait()
        return [app.publish("urn:x", {}) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        ids = [each for some in pool.map(publish, range(8)) for each in some]
    assert sorted(m.id for m in app.storage.messages("default", limit=999)) == sorted(ids)
