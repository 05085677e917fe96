"""Samples that are stored in Arrow tables.

Importing this package imports pyarrow, which is optional and slow to load, so formats import it on first read.
"""

from typing import TYPE_CHECKING

from pipeline.extension import import_optional

if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = import_optional("pyarrow", "tables")

__all__ = ["pa"]
