"""The contract suite fails a transport that claims a feature and breaks it."""

import pytest
from msgspec.structs import replace

from babelqueue import InMemoryTransport
from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Settlement
from babelqueue.testing.contract import TransportContract
from babelqueue.testing.contract.rig import Quirks, Rig


def sending(change):
    def spoil(transport):
        send = transport.send
        transport.send = lambda messages: send([change(each) for each in messages])

    return spoil


def ignoring(**defaults):
    return sending(
        lambda each: replace(each, options=each.options and replace(each.options, **defaults))
    )


def sending_one_by_one(transport):
    send = transport.send
    transport.send = lambda messages: [send([each]) for each in messages] and None


def sending_before_the_ack(transport):
    def open(queue):
        def ack_and_send(delivery, messages):
            transport.send(messages)
            for failure in consumer.settle([Settlement(Action.ACK, delivery)]):
                raise failure.error

        consumer = InMemoryTransport.open(transport, queue)
        consumer.ack_and_send = ack_and_send
        return consumer

    transport.open = open


def deleting_nothing(transport):
    transport.storage.delete = lambda queue, id: None


def ending_no_delay(transport):
    transport.browser.end_delay = lambda queue, ref: True


without_keys = sending(lambda each: replace(each, key=None))

DEFECTS = {
    Feature.PRIORITY: (ignoring(priority=0), "higher_priorities_come_first_and_equals_in_order"),
    Feature.EXPIRY: (ignoring(ttl=None), "an_expired_message_is_never_handed_out"),
    Feature.DEDUPE: (ignoring(dedupe_key=None), "racing_senders_all_learn_which_message_won"),
    Feature.OWN_IDS: (ignoring(own_id=None), "an_own_id_is_unique_within_its_queue"),
    Feature.BACKPRESSURE: (ignoring(max_pending=None), "racing_senders_keep_to_max_pending"),
    Feature.ORDERED_KEYS: (without_keys, "a_key_is_with_one_consumer_at_a_time"),
    Feature.STRICT_KEY_ORDER: (without_keys, "a_delayed_message_holds_back_only_its_own_key"),
    Feature.ATOMIC_BATCHES: (sending_one_by_one, "a_conflict_undoes_the_whole_batch"),
    Feature.PUBLISH_WITH_ACK: (sending_before_the_ack, "a_stale_ack_sends_nothing"),
    Feature.BROWSING: (ending_no_delay, "one_delay_is_ended"),
    Feature.STORAGE: (deleting_nothing, "a_message_is_found_and_deleted_by_its_id"),
}


@pytest.mark.parametrize("feature", Feature)
def test_a_broken_feature_fails_one_of_its_cases(feature):
    spoil, name = DEFECTS[feature]
    case = getattr(TransportContract(), f"test_{name}")
    assert feature in case.features
    with InMemoryTransport() as transport:
        spoil(transport)
        with pytest.raises((AssertionError, pytest.fail.Exception)):
            case(Rig(transport, "q", Quirks()))
