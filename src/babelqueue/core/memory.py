"""How much memory this process uses."""

import sys


def peak_bytes() -> int | None:
    """The most that it has held at once. None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
