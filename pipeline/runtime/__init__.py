"""Layer 7: running a plan, as async generators over chunks joined by bounded channels."""
