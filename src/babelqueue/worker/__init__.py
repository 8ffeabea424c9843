"""The worker: a pump for each queue feeds the executor, and the policy decides each outcome."""
