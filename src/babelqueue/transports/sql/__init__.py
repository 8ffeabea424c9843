"""What the SQLite and PostgreSQL transports share: everything that is not their SQL."""
