"""The record index of a file source, and random access through it.

`store` opens an index, `builder` scans the data files for it, and `file_format` defines its stored form.
`source` has the ops of an indexed source, which use `range_reading`, `remote_reading` and `parsing`.
`subset` implements `split` for files that have counts only.
"""
