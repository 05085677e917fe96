"""Layer 3: the passes that turn ops into a plan, and checkpoints of a plan."""
