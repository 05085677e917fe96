"""The `tfrecord` source. Its cursor is (byte offset of a record,)."""
