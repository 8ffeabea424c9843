"""The geometry of the charts, which the templates draw as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

HEIGHT = 100
_LEAST_VISIBLE_HEIGHT = 1.5


@dataclass(frozen=True)
class Bar:
    began: float
    """Unix seconds."""
    height: float
    label: str


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    top: str
    middle: str
    is_empty: bool


def bar_chart(
    points: Sequence[tuple[float, float | None]],
    label: Callable[[float], str],
    scale_label: Callable[[float], str],
    least_top: float = 2,
) -> Chart:
    """From the start and the value of each period. None is a period with nothing to measure."""
    highest = max((value or 0 for _, value in points), default=0)
    top = _round_up(max(highest, least_top))
    bars = [
        Bar(began, _height(value, top), "nothing ran" if value is None else label(value))
        for began, value in points
    ]
    return Chart(bars, scale_label(top), scale_label(top / 2), not highest)


def _height(value: float | None, top: float) -> float:
    return round(max(HEIGHT * value / top, _LEAST_VISIBLE_HEIGHT), 1) if value else 0


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    magnitude = 10.0 ** math.floor(math.log10(value))
    return next(step * magnitude for step in (1, 2, 4, 6, 8, 10) if step * magnitude >= value)
