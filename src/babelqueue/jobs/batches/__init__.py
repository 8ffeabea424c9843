"""Batches: a message that is published once a group of others have all ended."""
