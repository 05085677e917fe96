"""Layer 4: running one chunk through fused stages."""
