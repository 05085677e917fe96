"""The `tokens` source."""
