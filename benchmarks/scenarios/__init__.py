"""The measurements. A scenario takes a `Workload` and records its figures there.

Each runs in a fresh process, in our environment or a peer's, so import only what both have.
"""
