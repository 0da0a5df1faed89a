"""Verification, size, latency and quality. These functions are given a running model, whatever its format."""
