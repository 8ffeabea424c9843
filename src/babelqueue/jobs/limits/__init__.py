"""Rate and concurrency limits that hold across workers."""
