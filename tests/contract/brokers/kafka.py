import os
import uuid
from contextlib import contextmanager
from types import MappingProxyType

from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from babelqueue.transports.registry import transport_for
from tests.contract.brokers.base import Broker
from tests.servers.kafka import KafkaServer
from tests.support import wait_until

_RUN = uuid.uuid4()
_ONE_OWNER = "a partition has one owner, whose records no other worker can take"
_NO_PROXY = "clients bypass this proxy; transports/kafka/test_connections.py has one that works"
_JOINING_WHILE_HOLDING = (
    "test_renewal_keeps_a_message_past_its_lease",
    "test_one_batch_may_mix_actions",
    "test_one_batch_may_go_to_several_queues",
    "test_a_popped_body_that_is_not_text_can_be_published_again",
)


class Kafka(Broker):
    server = "kafka"
    shares_a_queue = False
    retries_by_copy = False
    counts_exactly = False
    exempt = MappingProxyType(
        {
            "test_short_jobs_do_not_wait_for_a_long_one_on_another_worker": _ONE_OWNER,
            "test_sigterm_finishes_the_running_job_and_frees_the_waiting_ones": _ONE_OWNER,
            "test_a_lapsed_holder_changes_nothing": "a lease lasts as long as its process runs",
            "test_a_delay_longer_than_the_lease_runs_once_and_not_early_across_restarts": (
                "delays need tiers and a reinjector, as in transports/kafka/test_reinjector.py"
            ),
            "test_a_worker_consumes_again_after_its_socket_goes_silent": _NO_PROXY,
            "test_nothing_is_lost_when_connections_are_cut_under_load": _NO_PROXY,
            "test_a_publisher_whose_idle_connection_was_closed_just_works": _NO_PROXY,
            "test_publishing_to_a_silent_broker_raises_and_close_returns": _NO_PROXY,
        }
    )

    def options(self, lease):
        return {
            "session.timeout.ms": lease * 1000,
            "heartbeat.interval.ms": 200,
            "delivery_timeout": 5,
        }

    def url(self, lease):
        # A group for each test, or each would wait for the others' rebalances.
        return f"{super().url(lease)}&group_id={uuid.uuid5(_RUN, _current_test()).hex}"

    def url_for_one_thread(self, lease):
        if not any(name in _current_test() for name in _JOINING_WHILE_HOLDING):
            return self.url(lease)
        # By default a new member waits for all that others hold, which that thread cannot settle.
        return f"{self.url(lease)}&partition.assignment.strategy=cooperative-sticky"

    def create_queue(self, queue, options=""):
        with transport_for(f"{self.address}?{options}") as transport:
            transport.admin.setup(queue, transport.dead_letter_queue(queue))

    def delete_queue(self, queue):
        admin = self.admin()
        admin.delete_topics([queue])[queue].result()
        wait_until(lambda: queue not in admin.list_topics().topics)

    @contextmanager
    def refusing_writes(self, queue):
        self.configure(queue, "max.message.bytes", "1")
        yield
        self.configure(queue, "max.message.bytes", "1048588")

    def admin(self):
        return AdminClient({"bootstrap.servers": self.address.removeprefix("kafka://")})

    def configure(self, topic, name, value):
        admin = self.admin()
        change = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[change])
        admin.incremental_alter_configs([resource])[resource].result()
        wait_until(lambda: self.setting(topic, name) == value)

    def setting(self, topic, name):
        admin, resource = self.admin(), ConfigResource("topic", topic)
        return admin.describe_configs([resource])[resource].result()[name].value

    @classmethod
    def private_server(cls, directory):
        return KafkaServer(directory)


def _current_test():
    return os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]


BROKERS = {"kafka": Kafka}
