"""Size, latency and agreement."""
