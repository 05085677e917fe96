"""Layer 9: the public classes and functions."""
