"""Benchmarks of Headrace against other data loaders: python -m benchmarks --help."""
