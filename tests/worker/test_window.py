import math
from types import SimpleNamespace

import pytest

from babelqueue.transports.messages import Action, Delivery, Settlement
from babelqueue.worker import window as window_module
from babelqueue.worker.settings import Settings
from babelqueue.worker.tray import Tray


@pytest.mark.parametrize(("handler_ended", "taken_back"), [(True, 0), (False, 1)])
def test_a_slow_broker_is_not_taken_for_a_slow_handler(monkeypatch, handler_ended, taken_back):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(window_module, "time", clock)
    tray = Tray(dispatcher=None)
    window = window_module.Window([tray], Settings(), None, math.inf)

    def hand_out():
        delivery = Delivery(b"", None)
        assert window.admit(tray, [delivery]) == 1
        tray.unstarted.append(delivery)

    hand_out()
    running = tray.take()
    if handler_ended:
        tray.finish(Settlement(Action.ACK, running))
    clock.monotonic = lambda: 5.0  # the pump was away at the broker
    hand_out()
    assert len(window.take_back_surplus(tray, everything=False)) == taken_back
