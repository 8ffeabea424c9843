import subprocess
import sys

from babelqueue.core.memory import peak_bytes


def test_a_process_does_not_report_the_memory_of_the_one_that_started_it():
    held = b"x" * 60_000_000
    program = "from babelqueue.core.memory import peak_bytes; print(peak_bytes())"
    reported = int(subprocess.check_output([sys.executable, "-c", program]))
    assert 1e6 < reported < len(held) < peak_bytes()
