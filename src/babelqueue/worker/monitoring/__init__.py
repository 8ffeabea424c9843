"""What a worker tells operators through the state store: its heartbeat, and its counts."""
