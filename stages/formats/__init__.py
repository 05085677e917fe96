"""Sources that read records from files.

`scan` is the shared source op, `base` defines the `Format` interface that it calls, and each file format
implements that interface in one module or subpackage.
"""
