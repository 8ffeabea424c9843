"""Cuts work into batches that are bounded by count and by bytes."""

BATCH_BYTES = 2**20
"""A batch takes no further message once it has this many bytes."""
