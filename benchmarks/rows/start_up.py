"""How long importing takes."""

from benchmarks.brokers import memory
from benchmarks.measuring import Row, Run
from benchmarks.rows.builders import with_peer
from benchmarks.scenarios.common import start_up

IMPORT_SLOWDOWN = 1.5


def importing(statement: str) -> Row:
    run = Run(memory, start_up, 1, options={"statement": statement})
    return Row(statement, "time", *with_peer(run, 1), 1 / IMPORT_SLOWDOWN, " ms")


ROWS = [
    importing("import babelqueue"),
    importing("from babelqueue import BabelQueue"),
]
