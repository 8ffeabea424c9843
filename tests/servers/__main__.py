"""Fetch what the tests run, beforehand, so that no download counts against a test's timeout."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.peers import peer_python
from tests.servers import kafka, sqs
from tests.servers.maven import classpath
from tests.servers.programs import find_program

with ThreadPoolExecutor(max_workers=8) as pool:
    fetches = [
        pool.submit(find_program, "redis-server", "redis-server"),
        pool.submit(find_program, "rabbitmq-server", "rabbitmq-server"),
        pool.submit(find_program, "actionlint", "actionlint"),
        pool.submit(classpath, kafka.ARTIFACT),
        pool.submit(classpath, kafka.LOGGER),
        pool.submit(classpath, sqs.ARTIFACT),
        pool.submit(peer_python),
    ]
for fetch in fetches:
    try:
        fetch.result()
    except pytest.skip.Exception as missing:
        print(f"Some tests will be skipped: {missing.msg}")
