"""Layer 3: counters and traces of a running epoch."""
