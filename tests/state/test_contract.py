import pytest

from babelqueue.state.registry import store_for

pytest.register_assert_rewrite("babelqueue.testing.state_contract")

from babelqueue.testing.state_contract import StateStoreContract  # noqa: E402


class TestStateStores(StateStoreContract):
    @pytest.fixture(params=["memory", "sqlite"])
    def store(self, request, tmp_path):
        urls = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/state.db"}
        with store_for(urls[request.param]) as store:
            yield store
