from contextlib import contextmanager

import psycopg

from tests.contract.brokers.base import Broker
from tests.servers.postgres import PostgresServer


class Postgres(Broker):
    server = "postgres"

    def delete_queue(self, queue):
        self._run(f"DELETE FROM babelqueue.messages WHERE queue = '{queue}'")

    @contextmanager
    def refusing_writes(self, queue):
        self._run(
            f'ALTER TABLE babelqueue.messages ADD CONSTRAINT "{queue}" '
            f"CHECK (queue <> '{queue}') NOT VALID"
        )
        try:
            yield
        finally:
            self._run(f'ALTER TABLE babelqueue.messages DROP CONSTRAINT "{queue}"')

    @classmethod
    def private_server(cls, directory):
        return PostgresServer(directory)

    def _run(self, statement):
        with psycopg.connect(self.address, autocommit=True) as connection:
            connection.execute(statement)


BROKERS = {"postgres": Postgres}
