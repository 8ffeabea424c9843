import pytest

from babelqueue.admin.maintenance import backup, maintain
from babelqueue.exceptions import UnsupportedError


def test_dead_letters_are_kept_unless_a_retention_is_given(app, fail, tmp_path):
    fail("no stock")
    assert backup(app, str(tmp_path / "copy.db")) == (tmp_path / "copy.db").stat().st_size
    assert maintain(app).removed_dead == 0
    assert maintain(app, keep_dead=0).removed_dead == 1


def test_a_broker_without_storage_is_named(redis_app):
    with pytest.raises(UnsupportedError, match=r"maintain is for .* not Redis"):
        maintain(redis_app)
