"""What `worker` and `exec` add around an app: loading, logs, processes, probes and metrics."""
