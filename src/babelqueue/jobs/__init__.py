"""What an app builds on messages: job objects, tracking, schedules, limits, debouncing, batches."""
