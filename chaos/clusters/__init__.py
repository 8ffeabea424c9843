"""Brokers of three nodes, which must go on working while one is dead."""
