"""A third party's transport. It uses only what the first release of the seam offered."""

import time
from collections import defaultdict, deque

from babelqueue.transports.admin import Admin, Counts
from babelqueue.transports.base import Consumer, Traits, Transport
from babelqueue.transports.messages import Action, Delivery


class AcmeTransport(Transport):
    def __init__(self, url):
        super().__init__()
        self.url = url
        self.queues = defaultdict(deque)
        self.traits = Traits(name="Acme", renew_every=None, max_delay=0, headers=False)
        self.admin = AcmeAdmin(self.queues)

    def send(self, messages):
        for message in messages:
            self.queues[message.queue].append(message.body)

    def open(self, queue):
        return AcmeConsumer(self, self.queues[queue])

    def disconnect(self):
        pass


class AcmeConsumer(Consumer):
    def __init__(self, transport, bodies):
        self.transport, self.bodies = transport, bodies

    def reserve(self, limit, wait):
        if not self.bodies:
            time.sleep(min(wait, 0.01))
        return [Delivery(self.bodies.popleft(), None) for _ in range(min(limit, len(self.bodies)))]

    def renew(self, held):
        return []

    def settle(self, batch):
        for each in batch:
            if each.copy:
                self.transport.send([each.copy])
            elif each.action is Action.RELEASE:
                self.bodies.appendleft(each.delivery.body)
        return []

    def close(self):
        pass


class AcmeAdmin(Admin):
    def __init__(self, queues):
        self.queues = queues

    def count(self, queue):
        return Counts(len(self.queues[queue]), None, None)

    def scan(self, queue, wait=1.0):
        raise NotImplementedError
