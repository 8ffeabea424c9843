"""A transport for the chaos harness to catch."""

import json

from babelqueue.core.messages import Action, Settlement
from babelqueue.transports.registry import transport_for


def number_of(message):
    return json.loads(message.body)["data"]["n"]


def connect(url):
    """Mistreats a few messages, each in another way. Number 23 fails once, 7 and 57 always."""
    transport = transport_for(url)
    send, open_consumer = transport.send, transport.open

    def send_badly(messages):
        for message in messages:
            if number_of(message) == 2:
                message.body = message.body.replace(b"10.0", b"10")
        send([m for m in messages for _ in range({1: 0, 4: 2}.get(number_of(m), 1))])

    def spoil(settlement):
        delivery, copy = settlement.delivery, settlement.copy
        match number_of(delivery), settlement.action:
            case 7, Action.DEAD_LETTER:
                return Settlement(Action.ACK, delivery)
            case 23, Action.RETRY:
                copy.body = copy.body.replace(b"9007199254740993", b"9007199254740992")
            case 57, Action.DEAD_LETTER:
                send([copy])
        return settlement

    def open_badly(queue):
        consumer = open_consumer(queue)
        reserve, settle = consumer.reserve, consumer.settle

        def reserve_badly(limit, wait):
            deliveries = reserve(limit, wait)
            for delivery in deliveries:
                delivery.lapses = 5 if number_of(delivery) == 90 else 0
            return deliveries

        consumer.reserve = reserve_badly
        consumer.settle = lambda batch: settle([spoil(settlement) for settlement in batch])
        return consumer

    transport.send, transport.open = send_badly, open_badly
    return transport
