"""A SQLite file: its connection, URL options, format and write-ahead log."""
