"""Layer 5: worker processes, the fork server that starts them, and the messages that they exchange."""
