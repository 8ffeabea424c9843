"""Tracking, schedules, limits, debouncing and batches under faults."""
