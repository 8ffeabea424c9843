import pytest

from babelqueue.state.registry import store_for

pytest.register_assert_rewrite("babelqueue.testing.state_contract")

from babelqueue.testing.state_contract import StateStoreContract  # noqa: E402


class TestStateStores(StateStoreContract):
    @pytest.fixture(
        params=["memory", "sqlite", "postgres", "pgbouncer", "redis", "sentinel", "cluster"]
    )
    def store(self, request, url_of):
        with store_for(url_of(request.param)) as store:
            yield store
