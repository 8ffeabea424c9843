"""A transport for the chaos harness to catch."""

import json

from babelqueue.core.messages import Action, Outgoing, Settlement
from babelqueue.envelope.summary import summarize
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

    def spoil(queue, settlement):
        delivery, copy = settlement.delivery, settlement.copy
        match number_of(delivery), settlement.action:
            case 7, Action.DEAD_LETTER:
                return Settlement(Action.ACK, delivery)
            case 23, Action.RETRY:
                copy.body = copy.body.replace(b"9007199254740993", b"9007199254740992")
            case 57, Action.DEAD_LETTER:
                send([copy])
            case 90, Action.ACK:
                body = delivery.body
                send([Outgoing(transport.dead_letter_queue(queue), body, summarize(body))])
        return settlement

    def open_badly(queue):
        consumer = open_consumer(queue)
        settle = consumer.settle
        consumer.settle = lambda batch: settle([spoil(queue, each) for each in batch])
        return consumer

    transport.send, transport.open = send_badly, open_badly
    return transport
