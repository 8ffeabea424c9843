"""Connections to Redis: one server, Sentinel or Cluster. Importing a module needs redis-py."""
