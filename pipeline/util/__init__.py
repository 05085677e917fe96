"""Layer 0: utilities that know nothing of pipelines."""
