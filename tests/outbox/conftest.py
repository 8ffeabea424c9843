import pytest

from tests.outbox.tools import Broker, Database, Shop, new_database


@pytest.fixture(params=["sqlite", "postgres"])
def address(request, tmp_path, server_url):
    return server_url("postgres") if request.param == "postgres" else str(tmp_path / "shop.db")


@pytest.fixture
def database(address, queue):
    database = Database(address, table=queue)
    with database.relay_store() as store:
        store.create_table()
    return database


@pytest.fixture
def broker():
    with Broker() as broker:
        yield broker


@pytest.fixture
def shop(request, tmp_path, server_url, queue):
    """The user's own database, with nothing of ours in it. Its parameter is the dialect."""
    if getattr(request, "param", "postgresql").startswith("sqlite"):
        yield Shop(f"sqlite:///{tmp_path}/shop.db")
        return
    with new_database(server_url("postgres"), queue) as url:
        yield Shop(url)
