import pytest

from tests.servers.redis import RedisServer

# These run the release's own code, which needs git's history. `make test-upgrade` names the folder.
collect_ignore = ["live"]


@pytest.fixture
def empty_redis(tmp_path):
    """For data whose keys are fixed."""
    with RedisServer(tmp_path / "redis") as server:
        yield server.url
