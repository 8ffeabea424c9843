"""`python -m conformance`."""

import logging
import sys

from conformance.dependencies import missing_packages

if missing := missing_packages():
    print(
        f"Error: the conformance runner needs {', '.join(missing)}, which {sys.executable} lacks. "
        "In the root of the clone, run: pip install '.[conformance]'",
        file=sys.stderr,
    )
    raise SystemExit(2)

from conformance.command import main

# Most cases make the worker log an error on purpose, which would clutter the output.
logging.getLogger("babelqueue").addHandler(logging.NullHandler())
main()
