"""Messages that workers publish at set times, with no leader and no process of their own."""
