"""The `tar` source, for WebDataset shards. Its cursor is (byte offset of a sample's first member,)."""
