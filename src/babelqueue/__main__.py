"""`python -m babelqueue` is the `babelqueue` command."""

import os
import sys

# Python puts the working folder first, where a file such as queue.py would replace a module that
# we need. The folder is added again when an app is loaded.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from babelqueue.cli import main

main(prog_name="babelqueue")
