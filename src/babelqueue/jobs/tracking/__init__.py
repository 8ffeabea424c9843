"""The status, progress, result and cancellation of jobs with `track=True`."""

FAILURES_IN = "failures", "jobs"
"""The collection and partition that has a record for as long as some job's says "failed"."""
