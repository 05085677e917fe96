"""Low-level access to Arrow types, arrays and buffers."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.formats.arrow import pa

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Dtypes(NamedTuple):
    physical: np.dtype  # of the Arrow buffer
    logical: np.dtype  # of the values


_NUMBER_DTYPES_BY_TYPE_ID = {
    pa.type_for_alias(name).id: Dtypes(np.dtype(name), np.dtype(name))
    for name in ("int8", "int16", "int32", "int64", "uint8", "float32", "float64")
}


def is_list_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a list. Maps, which subclass `ListType`, are not."""
    return type(arrow_type) in _LIST_TYPES


def is_text_type(arrow_type: pa.DataType) -> bool:
    """Return whether the values are `str` or `bytes`."""
    return arrow_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_text_dictionary_type(arrow_type: pa.DataType) -> bool:
    """Return whether the values are dictionary-encoded `str` or `bytes`, as categories are."""
    return pa.types.is_dictionary(arrow_type) and is_text_type(arrow_type.value_type)


def has_numpy_dtype(arrow_type: pa.DataType) -> bool:
    return pa.types.is_primitive(arrow_type) and get_dtypes(arrow_type) is not None


def get_dtypes(arrow_type: pa.DataType) -> Dtypes | None:
    # Hashing a type formats it as a string, which a wide table would do for each column of each chunk.
    return _NUMBER_DTYPES_BY_TYPE_ID.get(arrow_type.id) or _infer_dtypes(arrow_type)


@lru_cache(maxsize=256)
def _infer_dtypes(arrow_type: pa.DataType) -> Dtypes | None:
    if pa.types.is_date32(arrow_type):
        return Dtypes(np.dtype("int32"), np.dtype("datetime64[D]"))
    if pa.types.is_timestamp(arrow_type):
        name = f"datetime64[{arrow_type.unit}]"
    elif pa.types.is_duration(arrow_type):
        name = f"timedelta64[{arrow_type.unit}]"
    elif pa.types.is_boolean(arrow_type):
        name = "bool"
    elif pa.types.is_floating(arrow_type):
        name = f"float{arrow_type.bit_width}"
    elif pa.types.is_signed_integer(arrow_type):
        name = f"int{arrow_type.bit_width}"
    elif pa.types.is_unsigned_integer(arrow_type):
        name = f"uint{arrow_type.bit_width}"
    else:
        return None
    return Dtypes(np.dtype(name), np.dtype(name))


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """Return the values of `array`, as a view if possible. The value at a null is undefined.

    pyarrow's own `to_numpy` converts integers to floats if there are nulls.
    """
    dtypes = get_dtypes(array.type)
    assert dtypes
    start = array.offset
    stop = start + len(array)
    if start == stop:
        return np.empty(0, dtypes.logical)
    data_buffer = array.buffers()[1]
    if dtypes.logical.kind == "b":
        packed_bits = np.frombuffer(data_buffer, np.uint8, (stop + 7) // 8)[start // 8 :]
        bits = np.unpackbits(packed_bits, bitorder="little")
        return bits[start % 8 :][: len(array)].view(bool)
    return np.frombuffer(data_buffer, dtypes.physical, stop)[start:].astype(dtypes.logical, copy=False)


def make_index_array(indices: IntArray) -> pa.Array:
    """Return `indices` as an Arrow array. `pa.array` would import pandas."""
    index_buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(indices), [None, index_buffer])


def take_rows(table: pa.Table, rows: IntArray) -> pa.Table:
    """Return the rows of `table` at the indices `rows`, which must be in bounds."""
    import pyarrow.compute as pc  # slow to import, and unused by most pipelines

    # Arrow would check the bounds again for each column.
    return pc.take(table, make_index_array(rows), boundscheck=False)


def find_null_indices(array: pa.Array) -> list[int]:
    if not array.null_count:
        return []
    return np.flatnonzero(to_numpy(array.is_null())).tolist()


def flatten_lists(lists: pa.Array) -> tuple[pa.Array, IntArray]:
    """Return the items of all lists, and offsets such that list `i` is `items[offsets[i]:offsets[i + 1]]`."""
    offsets: IntArray
    if isinstance(lists.type, pa.FixedSizeListType):
        offsets = np.arange(lists.offset, lists.offset + len(lists) + 1) * lists.type.list_size
    elif len(lists):
        offsets = to_numpy(lists.offsets)
    else:
        offsets = np.zeros(1, np.int64)
    items = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
    return items, offsets - offsets[0]


def copy_to_arrow_buffer(*parts: bytes | bytearray) -> pa.Buffer:
    """Concatenate `parts` in memory that Arrow owns.

    Arrow's readers release their input on their own threads, which cannot take the GIL during shutdown.
    """
    buffer = pa.allocate_buffer(sum(map(len, parts)))
    with pa.FixedSizeBufferWriter(buffer) as writer:
        writer.writelines(parts)
    return buffer
