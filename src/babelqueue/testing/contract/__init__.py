"""The tests that every transport passes. To run them on your own:

class TestMyTransport(TransportContract):
    ordered = False

    @pytest.fixture
    def transport(self, lease):
        return MyTransport("my://localhost", lease=lease)
"""

from pkgutil import iter_modules

import pytest

# Before the imports, so that a failed assertion shows its values.
pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in iter_modules(__path__)))

from babelqueue.testing.contract.atomicity import AtomicityTests  # noqa: E402
from babelqueue.testing.contract.browsing import BrowsingTests  # noqa: E402
from babelqueue.testing.contract.enqueueing import EnqueueingTests  # noqa: E402
from babelqueue.testing.contract.keys import KeyTests  # noqa: E402
from babelqueue.testing.contract.leases import LeaseTests  # noqa: E402
from babelqueue.testing.contract.scanning import ScanningTests  # noqa: E402
from babelqueue.testing.contract.sending import SendingTests  # noqa: E402
from babelqueue.testing.contract.settling import SettlingTests  # noqa: E402
from babelqueue.testing.contract.storage import StorageTests  # noqa: E402

__all__ = ["TransportContract"]


class TransportContract(
    SendingTests,
    SettlingTests,
    LeaseTests,
    ScanningTests,
    EnqueueingTests,
    KeyTests,
    AtomicityTests,
    BrowsingTests,
    StorageTests,
):
    """Subclass it with a `transport` fixture whose leases last `lease` seconds.

    If queues must be created, also override the `queue` fixture: give the name of a new, empty
    queue whose dead-letter queue exists. The suite tests each feature that the transport's
    `Traits` claim. The class attributes of `Quirks` cover the other ways in which brokers differ.
    """
