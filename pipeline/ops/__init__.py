"""Layer 2: the immutable descriptions of stages, and the protocols that they run against."""
