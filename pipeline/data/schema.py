"""Schemas: declared field names, dtypes and shapes, with validation and lossless casts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.util.identity import stable_name
from pipeline.util.tree import ContainerKind, get_container_kind, get_field_names, rebuild_mapping
from pipeline.util.validation import validate_int

type Shape = tuple[int | None, ...]  # None matches any size on that axis

_NUMERIC_KINDS = "biufc"
_PYTHON_TYPES_BY_KIND: dict[str, type] = {"S": bytes, "U": str, "O": object}


# `stable_name` and `get_stable_state` keep the hash of these classes in disk cache keys independent of renames.
@stable_name("pipeline", "Field")
@dataclass(frozen=True)
class Field:
    """One field of a schema."""

    name: str
    dtype: np.dtype
    shape: Shape | None  # None matches any shape

    @staticmethod
    def from_spec(name: str, spec: Any) -> Field:
        """Parse `spec`, which is a dtype or `(dtype, shape)`."""
        dtype = spec
        shape = None
        if isinstance(spec, tuple | list) and len(spec) == 2:
            dtype, shape = spec
        if dtype is None or isinstance(dtype, tuple | list):
            raise TypeError(f"field {name!r} must be a dtype or (dtype, shape), not {spec!r}")
        if shape is not None:
            if not isinstance(shape, tuple | list):
                raise TypeError(f"the shape of field {name!r} must be a tuple, not {shape!r}")
            description = f"an axis size of field {name!r}"
            shape = tuple(None if size is None else validate_int(description, size) for size in shape)
        return Field(name, np.dtype(dtype), shape)

    def get_stable_state(self) -> dict[str, object]:
        return {"name": self.name, "dtype": self.dtype, "shape": self.shape}

    def conform(self, value: Any) -> Any:
        """Return `value` in this field's dtype. Raise ValueError for a wrong shape or a lossy cast."""
        value_type = type(value)
        if value_type is self.dtype.type and self.dtype.kind in _NUMERIC_KINDS and not self.shape:
            return value
        if value_type is np.ndarray and value.shape == self.shape and self.shape:
            if value.dtype == self.dtype:
                return value
            return self._cast_array(value)
        if self.dtype.kind in _PYTHON_TYPES_BY_KIND and not isinstance(value, np.ndarray):
            # Text is not converted: numpy's fixed-width dtypes truncate it, or drop trailing zero bytes.
            self._validate_objects(value)
            return value
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"field {self.name!r} should have shape {self.shape}, but is ragged") from None
        if array.ndim == 0 and self.shape == (1,):
            array = array.reshape(1)
        self._validate_shape(array.shape)
        if array.dtype != self.dtype:
            array = self._cast_array(array)
        if array.ndim == 0:
            return array[()]  # a numpy scalar
        return array

    def _validate_objects(self, value: object) -> None:
        expected_type = _PYTHON_TYPES_BY_KIND[self.dtype.kind]
        if expected_type is object and not self.shape:
            return
        objects = np.array(value, object)
        self._validate_shape(objects.shape)
        for element in objects.flat:
            if not isinstance(element, expected_type):
                raise ValueError(
                    f"field {self.name!r} should be {expected_type.__name__}, not {type(element).__name__}"
                )

    def _validate_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is None or shape == self.shape:
            return
        if len(shape) != len(self.shape) or any(
            expected not in (None, actual) for expected, actual in zip(self.shape, shape, strict=True)
        ):
            raise ValueError(f"field {self.name!r} should have shape {self.shape}, not {shape}")

    def _cast_array(self, array: np.ndarray) -> np.ndarray:
        source = array.dtype
        target = self.dtype
        if source.kind == target.kind == "f" and source.itemsize <= target.itemsize:
            return array.astype(target)
        if (source.kind in "biuf" and target.kind in _NUMERIC_KINDS) or source.kind == target.kind == "c":
            return self._cast_numbers(array)
        if source.kind == target.kind and not target.itemsize:  # a text dtype with no declared width
            return array
        if target.kind == "O" or (source.kind == target.kind and np.can_cast(source, target)):
            return array.astype(target)
        actual = repr(array.flat[0])[:40] if source.kind == "O" and array.size else source
        raise ValueError(f"field {self.name!r} should be {target}, and can't be cast from {actual}")

    def _cast_numbers(self, array: np.ndarray) -> np.ndarray:
        result = cast_exactly(array, self.dtype)
        if result is None:
            invalid = next(
                value for value in array.flat if cast_exactly(np.asarray(value), self.dtype) is None
            )
            raise ValueError(
                f"field {self.name!r} has the value {invalid}, which {self.dtype} can't represent"
            )
        return result


def cast_exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Cast `array` to `dtype`, or return None if a value would overflow or lose its fractional part.

    A cast to a floating-point dtype may round.
    """
    if dtype.kind in "fc":
        try:
            with np.errstate(over="raise", under="ignore"):
                return array.astype(dtype)
        except FloatingPointError:
            return None
    if array.size and not np.can_cast(array.dtype, dtype):
        minimum, maximum = _get_integer_range(dtype)
        if not minimum <= array.min().item() <= array.max().item() <= maximum:
            return None
        if array.dtype.kind == "f" and (array != np.trunc(array)).any():
            return None
    return array.astype(dtype)


def _get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(dtype)
    return limits.min, limits.max


@stable_name("pipeline", "Schema")
class Schema:
    """The declared top-level fields of a sample. `fields` maps each name to a dtype or `(dtype, shape)`."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        if not isinstance(fields, Mapping):
            raise TypeError(f'a schema is a dict like {{"image": ("float32", (28, 28))}}, not {fields!r}')
        if not fields:
            raise ValueError("a schema needs at least one field")
        self.fields = [Field.from_spec(name, spec) for name, spec in fields.items()]
        self.names = list(fields)

    def get_stable_state(self) -> dict[str, object]:
        return {"fields": self.fields, "names": self.names}

    def conform(self, sample: object) -> list[Any]:
        """Return the field values of `sample`, validated and cast, in the declared order."""
        # The lengths are equal, and passing `strict` would cost as much as conforming a field.
        return list(map(Field.conform, self.fields, self._get_field_values(sample)))  # noqa: B912

    def conform_structure(self, sample: Any) -> Any:
        """Like `conform`, but return a mapping, a tuple or a single value, whichever `sample` is."""
        values = self.conform(sample)
        kind = get_container_kind(type(sample))
        if kind is ContainerKind.MAPPING:
            return rebuild_mapping(sample, dict(zip(self.names, values, strict=True)))
        if kind is ContainerKind.TUPLE or len(values) > 1:
            return tuple(values)
        return values[0]

    def _get_field_values(self, sample: Any) -> Sequence[object]:
        names = self.names
        if type(sample) is tuple and len(sample) == len(names):
            return sample
        kind = get_container_kind(type(sample))
        if kind is ContainerKind.MAPPING:
            if sample.keys() != set(names):
                raise ValueError(f"expected the fields {names}: {self._describe_key_mismatch(sample)}")
            return [sample[name] for name in names]
        if kind is ContainerKind.TUPLE and set(get_field_names(sample) or ()) == set(names):
            return [getattr(sample, name) for name in names]
        if kind is ContainerKind.TUPLE or self._is_list_of_fields(sample):
            if len(sample) != len(names):
                raise ValueError(f"expected {len(names)} fields, {names}, but got {len(sample)}")
            return list(sample)
        if len(names) > 1:
            raise ValueError(f"expected a tuple or dict of the fields {names}, not {type(sample).__name__}")
        return [sample]

    def _describe_key_mismatch(self, sample: Mapping[str, object]) -> str:
        keys_by_problem = {
            "missing": [name for name in self.names if name not in sample],
            "undeclared": [key for key in sample if key not in self.names],
        }
        return " and ".join(f"{problem} {keys}" for problem, keys in keys_by_problem.items() if keys)

    def _is_list_of_fields(self, sample: object) -> bool:
        """With one declared field, a list is that field's value unless it holds one array of that rank."""
        if not isinstance(sample, list):
            return False
        if len(self.fields) > 1:
            return True
        rank = len(self.fields[0].shape or ())
        return len(sample) == 1 and isinstance(sample[0], np.ndarray) and sample[0].ndim == rank
