"""The URL, libpq's own settings, and TLS."""

import logging
import traceback
from pathlib import Path

import psycopg
import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import BabelQueueError, ConfigurationError, TransportError
from tests.servers.base import free_port
from tests.servers.postgres import PostgresServer, give_to_server
from tests.servers.redis_node import make_tls, write_certificate
from tests.support import wait_until

PASSWORD = "hunter2/@?%"
ENCODED = "hunter2%2F%40%3F%25"


class SecuredServer(PostgresServer):
    """The role `shop` needs TLS and a password."""

    def _create_data(self):
        super()._create_data()
        self.ca, own = make_tls(Path(self.data))
        own.chmod(0o600)
        give_to_server(own)
        Path(self.data, "pg_hba.conf").write_text(
            "host all postgres all trust\nhostssl all shop all scram-sha-256\n"
        )
        with Path(self.data, "postgresql.conf").open("a") as settings:
            settings.write(f"ssl = on\nssl_cert_file = '{own}'\nssl_key_file = '{own}'\n")


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with SecuredServer(tmp_path_factory.mktemp("secured")) as server:
        with psycopg.connect(server.url, autocommit=True) as admin:
            admin.execute(f"CREATE ROLE shop LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
        yield server


def url_of(server, password=ENCODED):
    return f"postgres://shop:{password}@127.0.0.1:{server.port}/postgres"


def assert_works(app):
    message_id = app.publish("urn:x", {"text": "x" * 200_000})
    with app.receive() as message:
        assert message.meta["id"] == message_id


def failure_of(url, caplog):
    """All that a user could see of a publish that fails."""
    caplog.set_level(logging.DEBUG)
    with pytest.raises(BabelQueueError) as caught, BabelQueue(url) as app:
        app.publish("urn:x", {})
    return "".join(traceback.format_exception(caught.value)) + caplog.text


def test_tls_is_verified_against_a_private_ca(secured, open_app, tmp_path, caplog):
    verified = f"{url_of(secured)}?sslmode=verify-full&sslrootcert="
    assert_works(open_app(f"{verified}{secured.ca}"))
    write_certificate(other := tmp_path / "other.pem")
    assert "certificate verify failed" in failure_of(f"{verified}{other}", caplog)
    assert "no encryption" in failure_of(f"{url_of(secured)}?sslmode=disable", caplog)


def test_libpqs_environment_variables_fill_in_the_url(secured, open_app, monkeypatch, caplog):
    for name, value in {
        "PGHOST": "127.0.0.1",
        "PGPORT": secured.port,
        "PGUSER": "shop",
        "PGPASSWORD": PASSWORD,
        "PGDATABASE": "postgres",
        "PGSSLMODE": "verify-full",
        "PGSSLROOTCERT": secured.ca,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert_works(open_app("postgresql://?schema=from_environment"))
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "standby")
    assert "not in hot standby" in failure_of("postgresql://", caplog)


def test_a_wrong_password_is_named_but_not_shown(secured, caplog):
    shown = failure_of(url_of(secured, "wrong" + ENCODED), caplog)
    assert "password authentication failed" in shown
    assert "hunter" not in shown


@pytest.mark.parametrize(
    "address",
    [
        "shop:hunter2@127.0.0.1:{port}/db",
        "127.0.0.1:{port}/db?password=hunter2",
        "shop:hunter2@127.0.0.1:{port}/db?sslmode=nonsense",
        "shop:hunter2@127.0.0.1:{port}/db?nonsense=1",
        "shop:hunter2%zz@127.0.0.1:{port}/db",
        "shop:hunter2 x@127.0.0.1:{port}/db",
        "shop:x@hunter2@127.0.0.1:{port}/db",
        "shop:hunter2/x@127.0.0.1:{port}/db",
        "shop:x?hunter2@127.0.0.1:{port}/db",
        "shop:x?hunter2=y@127.0.0.1:{port}/db",
        "shop:x#hunter2@127.0.0.1:{port}/db",
        "shop:hunter2@[::1/db",
    ],
)
def test_no_error_shows_the_password(address, caplog):
    assert "hunter2" not in failure_of(f"postgresql://{address.format(port=free_port())}", caplog)


@pytest.mark.parametrize(
    "option",
    ["schema=a%22b", "schema=pg_x", "pool_size=0", "retry_after=0", "poll_interval=x", "shema=x"],
)
def test_a_wrong_option_is_refused_by_name(option):
    with pytest.raises(ConfigurationError, match=option.partition("=")[0]):
        BabelQueue(f"postgresql://127.0.0.1/db?{option}")


@pytest.mark.parametrize(
    "setting", ["default_transaction_isolation%3Dserializable", "search_path%3D", "TimeZone%3DNZ"]
)
def test_the_sessions_own_settings_change_nothing(url, open_app, start_worker, setting):
    url += f"&options=-c%20{setting}"
    workers = [start_worker(url), start_worker(url)]
    open_app(url).publish_many("urn:x", [{"n": n} for n in range(30)], key="k", delay=0.01)
    wait_until(lambda: sum(map(len, workers)) >= 30)
    assert sorted(n for handled in workers for n in handled) == list(range(30))


def test_a_server_that_cannot_be_reached_is_a_transport_error(open_app):
    with pytest.raises(TransportError, match=r"PostgreSQL at 127\.0\.0\.1:\d+ \(database db\)"):
        open_app(f"postgresql://127.0.0.1:{free_port()}/db").stats()
