import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dedupe_key": 7}, "dedupe_key must be text, not int"),
        ({"id": b"a"}, "id must be text, not bytes"),
        ({"id": " "}, "id must not be blank"),
        ({"dedupe_key": "\udc80"}, "dedupe_key has a lone surrogate"),
        ({"key": 7}, "key must be text or bytes, not int"),
        ({"key": "\ud800"}, "key has a lone surrogate"),
        ({"priority": ""}, "priority must be a 32-bit whole number"),
        ({"headers": {"tenant": None}}, "header 'tenant' must be text, not NoneType"),
        ({"headers": {"tenant": 7}}, "header 'tenant' must be text, not int"),
        ({"headers": {7: "a"}}, "name of header 7 must be text, not int"),
        ({"headers": {"tenant": "\udc80"}}, "header 'tenant' has a lone surrogate"),
    ],
)
def test_a_wrong_option_gets_an_error_that_names_its_cause(options, complaint):
    with BabelQueue("memory://") as app:
        with pytest.raises(ConfigurationError, match=complaint):
            app.publish("urn:x", {}, **options)
        assert app.stats().ready == 0
