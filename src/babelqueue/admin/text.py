"""Counts, durations and long texts, in the words that operators are shown."""

UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float | None) -> str | None:
    """In the largest unit of which there are at least two: "90s", "14m", "3d"."""
    if seconds is None:
        return None
    unit = next((unit for unit, size in UNITS.items() if seconds >= 2 * size), "s")
    return f"{max(seconds, 0) // UNITS[unit]:.0f}{unit}"


def brief_duration(seconds: float | None) -> str | None:
    """As `duration`, but finer for times as short as a job's: "0.04ms", "250ms", "3.5s"."""
    if seconds is None or seconds >= 100:
        return duration(seconds)
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1000, "ms")
    return f"{value:.{0 if value >= 10 else 1 if value >= 1 else 2}f}{unit}"


def period(seconds: float) -> str:
    """Exact, in the largest unit that divides it: "90s", "5m", "1d"."""
    unit = next((unit for unit, size in UNITS.items() if seconds % size == 0), "s")
    return f"{seconds / UNITS[unit]:.12g}{unit}"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
