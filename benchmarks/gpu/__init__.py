"""Benchmarks for a machine with a GPU and many cores. Run them with `make bench-gpu`."""
