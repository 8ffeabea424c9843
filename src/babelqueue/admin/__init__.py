"""What operators do, with no user interface.

Each function takes an app, and returns values or raises a `BabelQueueError`. This file imports
nothing, so that `babelqueue --help` can use `admin.text` without loading the library.
"""
