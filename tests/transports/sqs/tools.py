"""A real client that is watched, and held to the limits that emulators let pass."""

import json
import re
from unittest.mock import patch

from botocore.exceptions import ClientError
from botocore.validate import validate_parameters

from babelqueue.transports.sqs import SqsTransport, admin
from tests.contract.brokers.sqs import Sqs

LEGAL_TEXT = re.compile(r"[\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]+")


class SetUpSqs(Sqs):
    """With the queues and the redrive policy that `setup` makes."""

    extra_options = ""

    def url(self, lease):
        return super().url(lease) + self.extra_options

    def create_queue(self, queue):
        # An emulator's queues are ready at once.
        with SqsTransport(self.url(60)) as transport, patch.object(admin, "NEW_QUEUE_SECONDS", 0):
            transport.admin.setup(queue, transport.dead_letter_queue(queue))

    def queue_url(self, name):
        return self.client.get_queue_url(QueueName=name)["QueueUrl"]


class Spy:
    """`fails(operation, entry)` gives None, or whether failing that entry is the sender's fault."""

    def __init__(self, client):
        self.client = client
        self.calls = []
        self.fails = lambda operation, entry: None
        self.denied = set()
        """Operations that the caller has no permission for."""

    def __getattr__(self, operation):
        return lambda **parameters: self._call(operation, parameters)

    def requests(self, operation):
        return [parameters for name, parameters in self.calls if name == operation]

    def entries(self, operation):
        return [entry for request in self.requests(operation) for entry in request["Entries"]]

    def _call(self, operation, parameters):
        meta = self.client.meta
        model = meta.service_model.operation_model(meta.method_to_api_mapping[operation])
        validate_parameters(parameters, model.input_shape)
        self.calls.append((operation, parameters))
        if operation in self.denied:
            raise ClientError({"Error": {"Code": "AccessDenied"}}, operation)
        send = getattr(self.client, operation)
        if "Entries" not in parameters:
            return send(**parameters)
        assert_aws_would_take(parameters["Entries"])
        faults = {entry["Id"]: self.fails(operation, entry) for entry in parameters["Entries"]}
        passed = [entry for entry in parameters["Entries"] if faults[entry["Id"]] is None]
        answer = send(**parameters | {"Entries": passed}) if passed else {}
        answer["Failed"] = answer.get("Failed", []) + [
            {"Id": at, "SenderFault": fault, "Code": "InvalidValue" if fault else "InternalError"}
            for at, fault in faults.items()
            if fault is not None
        ]
        return answer


def assert_aws_would_take(entries):
    assert 1 <= len(entries) <= 10
    texts = [entry["MessageBody"] for entry in entries if "MessageBody" in entry]
    for entry in entries:
        assert 0 <= entry.get("VisibilityTimeout", 0) <= 43_200
        attributes = entry.get("MessageAttributes", {})
        assert len(attributes) <= 10
        texts += [text for name, parts in attributes.items() for text in (name, *parts.values())]
    are_legal = all(isinstance(text, bytes) or LEGAL_TEXT.fullmatch(text) for text in texts)
    size = sum(len(text if isinstance(text, bytes) else text.encode()) for text in texts)
    assert are_legal
    assert size <= 2**20


def number_in(entry):
    return json.loads(entry["MessageBody"])["data"]["n"]
