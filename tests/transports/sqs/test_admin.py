import time

import pytest
from botocore.exceptions import ClientError

from babelqueue.exceptions import TransportError
from babelqueue.transports.sqs import SqsTransport


@pytest.mark.parametrize("server", ["sqs", "moto"])
@pytest.mark.parametrize("fifo", [False, True], ids=["standard", "fifo"])
def test_setup_creates_what_is_missing_unless_it_is_a_dry_run(broker, queue):
    with SqsTransport(broker.url(60)) as transport:

        def existed(dry_run):
            dead = transport.dead_letter_queue(queue)
            return [each.existed for each in transport.admin.setup(queue, dead, dry_run=dry_run)]

        assert existed(dry_run=True) == existed(dry_run=False) == [False] * 3
        assert existed(dry_run=False) == [True] * 3


@pytest.mark.parametrize("server", ["sqs", "moto"])
def test_a_missing_queue_names_the_command_that_creates_it(broker, queue):
    with SqsTransport(broker.url(60)) as transport:
        for action in (transport.pop, transport.admin.count, lambda q: transport.publish(q, "{}")):
            with pytest.raises(TransportError, match=f"{queue}.*no access.*babelqueue setup"):
                action(queue)


def test_a_prefix_saves_asking_for_the_queues_url(stage, broker, spy):
    transport = SqsTransport(client=spy, queue_url_prefix=f"{broker.address}/000000000000/")
    assert transport.admin.count(stage.queue).ready == 0
    assert spy.requests("get_queue_url") == []


@pytest.mark.parametrize("missing", ["", "-dlq"])
def test_setup_waits_until_a_new_queue_can_be_used(broker, spy, queue, missing):
    broker.create_queue(queue)
    broker.delete_queue(queue + missing)
    created_at = []

    def create_queue(**parameters):
        created_at.append(time.monotonic())
        return spy.client.create_queue(**parameters)

    def get_queue_url(**parameters):
        if created_at and time.monotonic() < created_at[-1] + 1:
            raise ClientError({"Error": {"Code": "QueueDoesNotExist"}}, "GetQueueUrl")
        return spy.client.get_queue_url(**parameters)

    spy.create_queue, spy.get_queue_url = create_queue, get_queue_url
    transport = SqsTransport(client=spy)
    transport.admin.setup(queue, f"{queue}-dlq")
    transport.publish(queue + missing, "{}")


@pytest.mark.parametrize("code", ["KmsAccessDenied", "KMS.AccessDeniedException"])
def test_a_refusal_by_kms_names_the_keys_permissions(stage, spied, spy, code):
    def refuse(**parameters):
        raise ClientError({"Error": {"Code": code}}, "SendMessageBatch")

    spy.send_message_batch = refuse
    with pytest.raises(TransportError, match="kms:GenerateDataKey"):
        spied.publish("urn:a", {})
