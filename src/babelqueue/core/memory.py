"""How much memory this process uses."""

import re
import sys
from contextlib import suppress


def peak_bytes() -> int | None:
    """The most that it has held at once. None on Windows."""
    if sys.platform == "win32":
        return None
    # On Linux, `getrusage` also counts the peak of the process that started this one.
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"VmHWM:\s*(\d+) kB", status.read()):
            return int(found[1]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
