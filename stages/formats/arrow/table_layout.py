"""The division of a table's columns into matrices of numbers and other columns."""

from collections import defaultdict, deque
from typing import NamedTuple

from stages.formats.arrow import pa
from stages.formats.arrow.arrays import has_numpy_dtype

_MAX_CACHED_LAYOUT_COUNT = 16


class ColumnGroup(NamedTuple):
    """The columns of one matrix."""

    arrow_type: pa.DataType
    column_indices: list[int]


class TableLayout:
    """Assigns each numeric column of `schema` to the group of its type, and the rest to `other_indices`."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.names: list[str] = schema.names
        self.other_indices: list[int] = []
        indices_by_type = defaultdict(list)
        for column_index, arrow_type in enumerate(schema.types):
            if has_numpy_dtype(arrow_type) and not pa.types.is_boolean(arrow_type):
                indices_by_type[arrow_type].append(column_index)
            else:
                self.other_indices.append(column_index)
        self.groups = list(map(ColumnGroup._make, indices_by_type.items()))


# A deque instead of `lru_cache`, because hashing a schema is slower than comparing it.
_cached_layouts: deque[TableLayout] = deque(maxlen=_MAX_CACHED_LAYOUT_COUNT)


def get_layout(schema: pa.Schema) -> TableLayout:
    for layout in _cached_layouts.copy():  # another thread may add one
        if layout.schema.equals(schema, check_metadata=True):
            return layout
    layout = TableLayout(schema)
    _cached_layouts.appendleft(layout)
    return layout
