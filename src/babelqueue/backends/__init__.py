"""Connections to SQLite and Redis, for transports and state stores alike."""
