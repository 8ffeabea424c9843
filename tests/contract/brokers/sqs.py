import os
from contextlib import contextmanager
from functools import cache
from tempfile import TemporaryDirectory
from types import MappingProxyType
from urllib.parse import urlencode

import boto3

from tests.contract.brokers.base import Broker
from tests.servers.sqs import REGION, ElasticMq, endpoint_of, url_for


@cache
def client_for(endpoint):
    return boto3.client("sqs", REGION, endpoint_url=endpoint)


@cache
def scratch_state_folder():
    return TemporaryDirectory(prefix="babelqueue-state-")


class Sqs(Broker):
    server = "sqs"
    ordered = False
    binary_bodies = False
    retries_by_copy = False
    counts_lapses = False
    exempt = MappingProxyType(
        {
            "test_sigterm_finishes_the_running_job_and_frees_the_waiting_ones": (
                "a standard queue has no order, so the waiting jobs may have run already"
            ),
            "test_a_message_that_kills_its_worker_is_dead_lettered_alone": (
                "the bound needs a state store; transports/sqs/test_crashes.py tests both ways"
            ),
            "test_a_password_is_never_shown": "an SQS URL has no password",
        }
    )

    def __init__(self, address):
        super().__init__(endpoint_of(address))
        # Without a state store, workers count crashes in a file, by default in the home folder.
        os.environ["XDG_STATE_HOME"] = scratch_state_folder().name
        self.client = client_for(self.address)

    def url(self, lease):
        return f"{url_for(self.address)}&{urlencode({'visibility_timeout': lease, 'wait_time': 2})}"

    def create_queue(self, queue):
        for name in (queue, f"{queue}-dlq"):
            self.client.create_queue(QueueName=name)

    def delete_queue(self, queue):
        self.client.delete_queue(QueueUrl=self.client.get_queue_url(QueueName=queue)["QueueUrl"])

    @contextmanager
    def refusing_writes(self, queue):
        self.delete_queue(queue)
        yield
        self.client.create_queue(QueueName=queue)

    @classmethod
    def private_server(cls, directory):
        return ElasticMq(directory, keeps_messages=True)


BROKERS = {"sqs": Sqs}
