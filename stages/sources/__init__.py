"""The sources that need no file format: datasets, iterables, arrays, paths and queues."""
