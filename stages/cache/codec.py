"""The record format of a cache: a sample as a JSON descriptor, followed by its binary buffers.

A record starts with a header of two lengths, its own and its descriptor's. In a descriptor, a JSON
array starts with a type tag, and any other JSON value represents itself. Arrays are decoded as views,
without a copy. Decoding a record from disk never imports or calls anything that the record names.
"""

import dataclasses
import datetime
import importlib
import json
import mmap
import struct
import sys
from collections import OrderedDict, UserDict
from collections.abc import Buffer, Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.extension import (
    ContainerKind,
    get_children,
    get_container_kind,
    is_optional_instance,
    is_rebuildable,
    is_tensor,
    serialization,
)

type EncodedSample = list[Buffer]  # the buffers that form one record
type RecordMemory = mmap.mmap | bytes
type _Descriptor = list[object]

_HEADER = struct.Struct("<QQ")
HEADER_BYTES = _HEADER.size
_ALIGNMENT_BYTES = 16

_JSON_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_COLLECTION_TYPES_BY_TAG: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPING_TYPES_BY_TAG: dict[str, type] = {cls.__name__: cls for cls in (dict, OrderedDict)}
# The types that are stored as `str(value)`.
_PARSERS_BY_TAG: dict[str, Callable[[str], object]] = {
    "Decimal": Decimal,
    "complex": complex,
    type(Path()).__name__: Path,
    **{cls.__name__: cls.fromisoformat for cls in (datetime.date, datetime.time, datetime.datetime)},
}
_PALETTE_MODES = ("P", "PA")

_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_scan_json = json.JSONDecoder().scan_once  # type: ignore[attr-defined]


class Codec:
    """Encodes and decodes records. Only a memory cache sets `allows_pickle`, to hold any other type."""

    def __init__(self, *, allows_pickle: bool) -> None:
        self.allows_pickle = allows_pickle
        self.classes: dict[str, object] = {}  # the records' dataclasses and namedtuples, by name

    def register_class(self, class_name: str) -> object:
        """Return the class "module:qualname", or None if it is not in an already imported module.

        Workers receive the registered classes with the codec.
        """
        module_name, _, qualname = class_name.partition(":")
        target: object = sys.modules.get(module_name)
        for name in qualname.split("."):
            target = getattr(target, name, None)
        if target and class_name not in self.classes:
            # A new dict, because another thread may be pickling the current one.
            self.classes = self.classes | {class_name: target}
        return target

    def encode_sample(self, sample: object) -> EncodedSample:
        encoder = _Encoder(self)
        descriptor = _encode_json(encoder.encode_value(sample)).encode("utf-8", "surrogatepass")
        descriptor += b" " * (-len(descriptor) % _ALIGNMENT_BYTES)
        header = _HEADER.pack(HEADER_BYTES + len(descriptor) + encoder.nbytes, len(descriptor))
        return [header + descriptor, *encoder.buffers]

    def decode_sample(self, memory: RecordMemory, offset: int) -> object:
        """Return the sample of the record at `offset`. Its arrays are views of `memory`."""
        start = offset + HEADER_BYTES
        end = start + _HEADER.unpack_from(memory, offset)[1]
        descriptor = _scan_json(memory[start:end].decode("utf-8", "surrogatepass"), 0)[0]
        return _Decoder(self, memory, end).decode_value(descriptor)


def read_record_size(memory: RecordMemory, offset: int) -> int:
    size: int = _HEADER.unpack_from(memory, offset)[0]
    return size


class _Encoder:
    """Builds the descriptor of one sample, and collects its buffers."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.buffers: EncodedSample = []
        self.nbytes = 0

    def encode_value(self, value: Any) -> object:
        """Return the descriptor of `value`."""
        value_type = type(value)
        if value_type in _JSON_SCALAR_TYPES:
            return value
        tag = value_type.__name__
        if _MAPPING_TYPES_BY_TAG.get(tag) is value_type:
            return [tag, self.encode_value(list(value)), self.encode_value(list(value.values()))]
        if _COLLECTION_TYPES_BY_TAG.get(tag) is value_type:
            if _JSON_SCALAR_TYPES.issuperset(map(type, value)):
                return [tag, True, list(value)]  # True: the elements need no decoding
            return [tag, False, list(map(self.encode_value, value))]
        if value_type is bytes or value_type is bytearray:
            return [tag, *self._append_buffer(value)]
        if value_type in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            descriptor = self._encode_array(value)
            if descriptor:
                return descriptor
        if _is_plain_tensor(value):
            data = value.contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
            dtype_name = str(value.dtype).removeprefix("torch.")
            return ["tensor", dtype_name, list(value.shape), *self._append_buffer(data)]
        if self._codec.allows_pickle:
            return ["pickle", *self._append_buffer(serialization.dumps(value))]
        return self._encode_without_pickle(value)

    def _append_buffer(self, data: Any) -> tuple[int, int]:
        """Append the one-dimensional byte buffer `data`, and return its offset and size."""
        offset = self.nbytes
        size = len(data)
        padding = bytes(-size % _ALIGNMENT_BYTES)
        self.buffers += (data, padding)
        self.nbytes += size + len(padding)
        return offset, size

    def _encode_array(self, value: np.ndarray | np.generic) -> _Descriptor | None:
        """Return None if the format can't represent the dtype of `value`."""
        array = np.asarray(value)
        if array.dtype == object:
            return ["objects", array.shape, self.encode_value(array.reshape(-1).tolist())]
        if array.dtype.hasobject:
            return None
        dtype_description = np.lib.format.dtype_to_descr(array.dtype)
        if np.lib.format.descr_to_dtype(dtype_description) != array.dtype:
            return None
        offset, _ = self._append_buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        is_scalar = isinstance(value, np.generic)
        return ["array", self.encode_value(dtype_description), array.shape, offset, is_scalar]

    def _encode_without_pickle(self, value: Any) -> object:
        value_type = type(value)
        is_standard_library = value_type.__module__.partition(".")[0] in sys.stdlib_module_names
        if value_type.__name__ in _PARSERS_BY_TAG and is_standard_library:
            return [value_type.__name__, str(value)]
        if value_type is datetime.timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if is_optional_instance(value, "PIL.Image", "Image") and value.mode not in _PALETTE_MODES:
            return ["image", value.mode, value.size, *self._append_buffer(value.tobytes())]
        class_name = f"{value_type.__module__}:{value_type.__qualname__}"
        field_names = _get_declared_fields(value_type)
        if field_names is not None and self._codec.register_class(class_name) is value_type:
            fields = [getattr(value, name) for name in field_names]
            return ["record", class_name, field_names, self.encode_value(fields)]
        if get_container_kind(value_type) is ContainerKind.MAPPING and is_rebuildable(value):
            # Restoring the type would run its code, so the items are stored as a dict.
            return self.encode_value(dict(zip(value, get_children(value), strict=True)))
        raise TypeError(
            f"a disk cache can't store a {value_type.__qualname__}, because it never pickles: convert it to "
            "an array, a number, text, a container, or a module-level dataclass or namedtuple"
        )


class _Decoder:
    """Rebuilds one sample, whose buffers start at `buffers_offset` in `memory`."""

    def __init__(self, codec: Codec, memory: RecordMemory, buffers_offset: int) -> None:
        self._codec = codec
        self._memory = memory
        self._buffers_offset = buffers_offset

    def decode_value(self, descriptor: object) -> Any:
        if type(descriptor) is not list:
            return descriptor
        tag = descriptor[0]
        if tag in _COLLECTION_TYPES_BY_TAG:
            _, has_only_scalars, elements = descriptor
            if not has_only_scalars:
                elements = map(self.decode_value, elements)
            return _COLLECTION_TYPES_BY_TAG[tag](elements)
        if tag in _MAPPING_TYPES_BY_TAG:
            _, keys, values = descriptor
            items = zip(self.decode_value(keys), self.decode_value(values), strict=True)
            return _MAPPING_TYPES_BY_TAG[tag](items)
        match descriptor:
            case "array", dtype_description, shape, offset, is_scalar:
                dtype = np.lib.format.descr_to_dtype(self.decode_value(dtype_description))
                if dtype.hasobject:
                    raise ValueError(f"the cache is corrupt: a binary array has the object dtype {dtype}")
                array = np.ndarray(shape, dtype, self._memory, self._buffers_offset + offset)
                return array[()] if is_scalar else array
            case "bytes", offset, size:
                return self._read_bytes(offset, size)
            case "bytearray", offset, size:
                return bytearray(self._read_bytes(offset, size))
            case "objects", shape, elements:
                return np.fromiter(self.decode_value(elements), object).reshape(shape)
            case "tensor", dtype_name, shape, offset, size:
                return _build_tensor(dtype_name, shape, self._read_bytes(offset, size))
            case "image", mode, dimensions, offset, size:
                pillow = importlib.import_module("PIL.Image")
                return pillow.frombytes(mode, dimensions, self._read_bytes(offset, size))
            case "timedelta", days, seconds, microseconds:
                return datetime.timedelta(days, seconds, microseconds)
            case "record", class_name, field_names, fields:
                return self._build_instance(class_name, field_names, self.decode_value(fields))
            case "pickle", offset, size if self._codec.allows_pickle:
                return serialization.loads(self._read_bytes(offset, size))
            case _, text if tag in _PARSERS_BY_TAG:
                return _PARSERS_BY_TAG[tag](text)
        raise ValueError(f"the cache is corrupt: a record has the invalid tag {tag!r}")

    def _read_bytes(self, offset: int, size: int) -> bytes:
        start = self._buffers_offset + offset
        return self._memory[start : start + size]

    def _build_instance(self, class_name: str, field_names: list[str], fields: list[object]) -> object:
        """Return an instance of a dataclass or namedtuple, without calling its constructor."""
        cls = self._codec.classes.get(class_name)
        if not isinstance(cls, type) or _get_declared_fields(cls) != field_names:
            raise TypeError(
                f"the cache holds a {class_name} with the fields {field_names}: import that class first"
            )
        if issubclass(cls, tuple):
            return tuple.__new__(cls, fields)
        instance: object = object.__new__(cls)
        for name, field in zip(field_names, fields, strict=True):
            object.__setattr__(instance, name, field)
        return instance


def _get_declared_fields(cls: type) -> list[str] | None:
    """Return the field names of a dataclass or namedtuple whose fields are its whole content."""
    if dataclasses.is_dataclass(cls) and not issubclass(cls, dict | UserDict):
        return [field.name for field in dataclasses.fields(cls)]
    if get_container_kind(cls) is ContainerKind.TUPLE and hasattr(cls, "_fields"):
        return list(cls._fields)
    return None


def _is_plain_tensor(value: Any) -> bool:
    """Return whether `value` is a tensor that its dtype, shape and bytes describe completely."""
    if not is_tensor(value) or type(value).__name__ != "Tensor":
        return False
    return value.is_cpu and not (value.is_sparse or value.requires_grad)


def _build_tensor(dtype_name: str, shape: list[int], data: bytes) -> object:
    torch = importlib.import_module("torch")
    tensor = torch.empty(shape, dtype=getattr(torch, dtype_name))
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor
