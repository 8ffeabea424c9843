import pytest

from tests.servers.redis_cluster import RedisCluster
from tests.servers.redis_sentinel import RedisSentinel


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="module")
def sentinel(tmp_path_factory):
    with RedisSentinel(tmp_path_factory.mktemp("sentinel")) as running:
        yield running


@pytest.fixture
def url_of(request, tmp_path, server_url):
    """The URL of a kind of store. Only the servers that a test asks for are started."""

    def url(kind):
        if kind in ("cluster", "sentinel"):
            return request.getfixturevalue(kind).url
        files = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/state.db"}
        return files.get(kind) or server_url(kind)

    return url
