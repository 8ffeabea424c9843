"""Reads the JSON that `publish` and `validate` are given, and makes messages of it."""
