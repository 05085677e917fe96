"""Soak test: random pipelines under random faults. See `python -m tests.soak --help`."""
