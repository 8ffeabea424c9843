"""Batches: a message that is published once a group of others have all ended."""

HANDOVERS_IN = "batch_handovers", "all"
"""The collection and partition of `recovery.py`, which a worker loads only if it finds any."""
