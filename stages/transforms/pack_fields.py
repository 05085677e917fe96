"""The fields of the samples that `pack` reads, and of the rows that it yields."""

from collections.abc import Mapping, Sequence
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import cast_exactly, validate_int

type PackPad = int | Mapping[str, float]
# One sample: equally long arrays, in the order of the field names.
type FieldArrays = tuple[NDArray[Any], ...]
type PackedRow = dict[str, NDArray[Any]]

ADDED_FIELD_NAMES = ("segment_ids", "positions")
ROW_ITEM_TEMPLATE = "the row that starts with {}"  # for error messages; {} describes its first sample
_TOKENS_NAME = "tokens"  # the output field of samples that are not dicts


def validate_pad(pad: object) -> PackPad:
    """Return `pad` as an int, or as a dict of numbers by field name."""
    if not isinstance(pad, Mapping):
        return validate_int("pad", pad, None)
    for name, value in pad.items():
        if not isinstance(value, Real):
            raise TypeError(f"pad[{name!r}] must be a number, not {value!r}")
        if name in ADDED_FIELD_NAMES:
            raise ValueError(f"pad cannot set {name!r}, which is always padded with 0")
    return dict(pad)


class FieldLayout:
    """The field names and dtypes that all samples of an epoch must have. The first samples determine them."""

    def __init__(self, max_length: int | None, pad: PackPad) -> None:
        self._max_length = max_length
        self._pad = pad
        self._is_mapping: bool | None = None
        self._dtypes: list[np.dtype[Any]] = []  # empty until a sample has a token
        self.names: list[str] = []
        self.pad_values: list[float] = []

    def convert_samples(self, samples: list[Any]) -> tuple[list[FieldArrays], Exception | None]:
        """Return the fields of each sample before the first that cannot be packed, and the error of that one."""
        if self._are_token_arrays(samples):
            return list(zip(samples, strict=True)), None
        converted: list[FieldArrays] = []
        try:
            converted.extend(map(self._convert_sample, samples))
        except Exception as error:
            return converted, error
        return converted, None

    def _are_token_arrays(self, samples: list[Any]) -> bool:
        """Return whether all `samples` are valid 1-D arrays with the dtype of the earlier samples."""
        return (
            self._is_mapping is False
            and set(map(type, samples)) == {np.ndarray}
            and set(map(attrgetter("ndim"), samples)) == {1}
            and list(set(map(attrgetter("dtype"), samples))) == self._dtypes
            and (self._max_length is None or max(map(len, samples)) <= self._max_length)
        )

    def _convert_sample(self, sample: object) -> FieldArrays:
        """Return the fields of `sample` as arrays. Raise TypeError or ValueError if it cannot be packed."""
        is_mapping = type(sample) is not np.ndarray and isinstance(sample, Mapping)
        if is_mapping is not self._is_mapping:
            self._set_names(sample)
        if is_mapping:
            assert isinstance(sample, Mapping)
            arrays = self._convert_mapping(sample)
            dtypes = [array.dtype for array in arrays]
        else:
            tokens = np.asarray(sample)
            if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
                actual = _describe_value(sample, tokens)
                raise TypeError(f"expected a one-dimensional array or list of integer tokens, not {actual}")
            arrays = (tokens,)
            dtypes = [tokens.dtype]
        token_count = len(arrays[0])
        if self._max_length is not None and token_count > self._max_length:
            raise ValueError(
                f"the sample has {token_count} tokens, which exceeds length={self._max_length}: "
                "truncate it, or pass split=True"
            )
        if dtypes != self._dtypes and token_count:
            self._set_dtypes(dtypes)
        return arrays

    def _set_names(self, sample: object) -> None:
        if self._is_mapping is not None:
            expected = f"a dict of {self.names}" if self._is_mapping else "a sequence of tokens"
            raise TypeError(f"expected {expected}, as the earlier samples were, not {type(sample).__name__}")
        names = list(sample) if isinstance(sample, Mapping) else [_TOKENS_NAME]
        if not names:
            raise ValueError("the sample is an empty dict: it needs at least one field of tokens")
        for name in ADDED_FIELD_NAMES:
            if name in names:
                raise ValueError(f"the sample has a field {name!r}, which pack adds: rename or remove it")
        if isinstance(self._pad, Mapping):
            unknown_names = [name for name in self._pad if name not in names]
            if unknown_names:
                raise ValueError(f"pad names {unknown_names}, but the fields to pack are {names}")
            self.pad_values = [self._pad.get(name, 0) for name in names]
        else:
            self.pad_values = [self._pad] * len(names)
        self.names = names
        self._is_mapping = isinstance(sample, Mapping)

    def _convert_mapping(self, sample: Mapping[str, object]) -> FieldArrays:
        if len(sample) != len(self.names) or not all(map(sample.__contains__, self.names)):
            raise ValueError(
                f"the sample has the fields {list(sample)}, but earlier samples had {self.names}"
            )
        arrays = tuple(_convert_field(name, sample[name]) for name in self.names)
        if len(set(map(len, arrays))) > 1:
            lengths = dict(zip(self.names, map(len, arrays), strict=True))
            raise ValueError(f"the fields must be equally long, but their lengths are {lengths}")
        return arrays

    def _set_dtypes(self, dtypes: Sequence[np.dtype[Any]]) -> None:
        for index, (name, dtype, pad) in enumerate(zip(self.names, dtypes, self.pad_values, strict=True)):
            subject = f"field {name!r} has" if self._is_mapping else "the tokens have"
            if self._dtypes and dtype != self._dtypes[index]:
                raise TypeError(f"{subject} dtype {dtype}, but earlier samples had {self._dtypes[index]}")
            if cast_exactly(np.asarray(pad), dtype) is None:
                raise ValueError(f"{subject} dtype {dtype}, which cannot represent pad={pad}")
        self._dtypes = list(dtypes)


def _convert_field(name: str, value: object) -> NDArray[Any]:
    array = np.asarray(value)
    if array.ndim != 1 or (array.dtype.kind not in "biuf" and array.size):
        raise TypeError(
            f"field {name!r} must be a one-dimensional array or list of numbers, not "
            f"{_describe_value(value, array)}: remove it before pack if it has no value for each token"
        )
    return array


def _describe_value(value: object, array: NDArray[Any]) -> str:
    if array.ndim:
        return f"{array.dtype} {array.shape}"
    return type(value).__name__
