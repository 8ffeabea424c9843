"""Our redrive, on dead letters that the published Python SDK wrote."""

from babelqueue.redrive import redrive
from tests.interop.driver import connect
from tests.interop.test_python_sdk import AWKWARD, exactly


def test_their_failure_goes_back_to_their_worker_and_their_poison_stays(ours, theirs, queue):
    theirs.run("publish_raw", bodies=["not JSON"])
    theirs.run("work")
    [message_id] = ours.run("publish", payloads=[AWKWARD], trace_id="trace-7")
    [failed] = theirs.run("work", fails=True, max_attempts=1)

    with connect(**ours.place["connection"]) as transport:
        result = redrive(transport, transport.dead_letter_queue(queue))

    fates = sorted((item.reason, item.to, item.redriven) for item in result.items)
    assert fates == [("failed", queue, True), ("poison", "", False)]
    [message] = theirs.run("work")
    assert (message["meta"]["id"], message["trace_id"]) == (message_id, "trace-7")
    assert message["attempts"] == 0 and "dead_letter" not in message
    assert exactly(message["data"]) == exactly(failed["data"])
