"""ElasticMQ, a server that speaks SQS."""

import json
import os
import socket
import time
from contextlib import closing, suppress
from urllib.parse import parse_qs, urlsplit

from tests.servers.base import LOOPBACK, Server
from tests.servers.maven import classpath
from tests.support import wait_until

ARTIFACT = "org.elasticmq:elasticmq-server_2.13:1.6.14"
REGION = "eu-west-1"


def keep_off_aws():
    """Whatever this process or its children ask of boto3 stays on loopback, with dummy keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        # Nothing can listen on port 0, so a client that was given no endpoint just fails.
        AWS_ENDPOINT_URL=f"http://{LOOPBACK}:0",
    )


def url_for(endpoint):
    return f"sqs://{REGION}?endpoint={endpoint}"


def endpoint_of(url):
    """The endpoint in an sqs:// URL. An endpoint is its own."""
    return parse_qs(urlsplit(url).query).get("endpoint", [url])[0]


class SqsServer(Server):
    start_timeout = 90

    @property
    def url(self):
        return url_for(f"http://{LOOPBACK}:{self.port}")

    def is_ready(self):
        socket.create_connection((LOOPBACK, self.port)).close()
        return True


class ElasticMq(SqsServer):
    def __init__(self, directory, *, keeps_messages=False):
        super().__init__(directory)
        self.keeps_messages = keeps_messages
        self._queues = set()

    def command(self):
        settings = {
            "node-address": {"host": LOOPBACK, "port": self.port},
            # Its strict limits stop at 256 KiB, a quarter of what AWS takes.
            "rest-sqs": {
                "bind-hostname": LOOPBACK,
                "bind-port": self.port,
                "sqs-limits": "relaxed",
            },
            "rest-stats": {"enabled": False},
            "aws": {"region": REGION},
            "messages-storage": {
                "enabled": self.keeps_messages,
                "uri": f"jdbc:h2:{self.directory / 'messages'};WRITE_DELAY=0",
            },
        }
        (self.directory / "settings.json").write_text(json.dumps(settings))
        return [
            "java",
            *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),
            "-Dconfig.file=settings.json",
            *("-cp", classpath(ARTIFACT)),
            "org.elasticmq.server.Main",
        ]

    def count_messages(self):
        """For each queue, in whatever state."""
        import boto3  # Here, since every test process imports this module.

        keep_off_aws()
        sqs = boto3.Session().client("sqs", REGION, endpoint_url=endpoint_of(self.url))
        counts = {}
        with closing(sqs):
            for url in sqs.list_queues().get("QueueUrls", []):
                found = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
                counts[url] = sum(int(n) for name, n in found.items() if "NumberOfMessages" in name)
        return counts

    def start(self):
        super().start()
        # It answers requests before it has restored its queues.
        wait_until(lambda: not self._queues or self._queues <= self.count_messages().keys())

    def stop(self):
        if self.keeps_messages and self.process and self.process.poll() is None:
            with suppress(Exception):  # It must be stopped even if it does not answer.
                self._queues = set(self.count_messages())
        super().stop()

    def wait_until_stored(self):
        """Unlike SQS, it confirms a message before it stores it, and can be seconds behind."""
        file = self.directory / "messages.mv.db"
        time.sleep(1)
        wait_until(lambda: time.time() - file.stat().st_mtime > 1, timeout=120)


SERVER = ElasticMq
