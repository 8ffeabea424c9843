"""Runs a conformance suite against this SDK. See docs/evidence/conformance.md."""
