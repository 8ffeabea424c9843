"""Ratios as an SVG bar chart, on a logarithmic scale that starts at a tie."""

import math
from html import escape

from benchmarks.table import figure

WIDTH, LABELS, MARGIN, TOP, LINE = 900, 430, 50, 56, 26
AHEAD, BEHIND, GRID = "#2a6fb0", "#c8501e", "#d8d8d8"
TITLE = "Times faster than each library (1 is a tie)"


def draw(ratios: dict[str, float]) -> str:
    powers = [math.log10(ratio) for ratio in ratios.values()]
    low, high = math.floor(min([*powers, 0])), math.ceil(max([*powers, 1]))
    bottom = TOP + LINE * len(ratios)

    def x(power: float) -> int:
        return round(LABELS + (power - low) / (high - low) * (WIDTH - LABELS - MARGIN))

    parts = ['<rect width="100%" height="100%" fill="white"/>', _text(12, 24, TITLE, size=15)]
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power)} {TOP - 4}V{bottom}" stroke="{GRID}"/>')
        parts.append(_text(x(power), TOP - 10, f"{10**power:g}", "middle"))
    for number, (label, power) in enumerate(zip(ratios, powers, strict=True)):
        y, (left, right) = TOP + LINE * number, sorted([x(0), x(power)])
        size = f'x="{left}" y="{y + 2}" width="{max(right - left, 1)}" height="{LINE - 5}"'
        parts += [
            _text(LABELS - 10, y + 17, label, "end"),
            f'<rect {size} fill="{AHEAD if power >= 0 else BEHIND}"/>',
            _text(right + 5, y + 17, figure(ratios[label])),
        ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 12}" '
        f'font-family="sans-serif" role="img" aria-label="{TITLE}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _text(x: int, y: int, text: str, anchor: str = "start", size: int = 13) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'
