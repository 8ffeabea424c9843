"""The status, progress, result and cancellation of jobs with `track=True`."""
