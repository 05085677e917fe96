"""`idx`: the IDX file format of MNIST and similar datasets."""

import gzip
import os
import struct
import zlib
from io import BufferedIOBase
from math import prod
from typing import Any

import numpy as np

from pipeline.extension import Pipeline
from stages.sources.arrays import Array, ArraysOp
from stages.stage_function import stage_function
from stages.storage.local import LocalListing
from stages.storage.paths import NoFilesError

_DTYPES_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_RANK = 32
_MAX_DATA_BYTES = 64 * 2**30
_READ_BYTES = 2**24


@stage_function
def idx(images: str | os.PathLike[str], labels: str | os.PathLike[str]) -> Pipeline[tuple[Array, Any]]:
    """Read `(image, label)` tuples from a pair of IDX files, in the dtypes of the files.

    The files may be gzipped. They are loaded into memory on first use.

    Args:
        images: The path of the file of images.
        labels: The path of the file of labels, which has the same number of rows.

    Raises:
        FileNotFoundError: One of the files does not exist.

    Example:
        >>> import struct
        >>> from pathlib import Path
        >>> import stages as st
        >>> from pipeline import Loader
        >>> _ = Path("images.idx").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2, 28, 28) + bytes(2 * 28 * 28))
        >>> _ = Path("labels.idx").write_bytes(struct.pack(">HBBI", 0, 8, 1, 2) + bytes([7, 3]))
        >>> [(image.shape, int(label)) for image, label in Loader(st.idx("images.idx", "labels.idx"))]
        [((28, 28), 7), ((28, 28), 3)]
    """
    images_path = os.fspath(images)
    labels_path = os.fspath(labels)
    for path in (images_path, labels_path):
        if not os.path.isfile(path):
            raise NoFilesError(f"there is no file {path!r}")
    return Pipeline(_IdxOp(images_path, labels_path))


class _IdxOp(ArraysOp):
    kind = "idx"

    def __init__(self, images_path: str, labels_path: str) -> None:
        super().__init__([], None)
        self._images_path = images_path
        self._labels_path = labels_path

    def get_identity(self) -> object:
        return LocalListing([self._images_path, self._labels_path])

    def count_samples(self) -> int:
        # The length is always requested before the first sample, and before the op is sent to a worker.
        if not self._columns:
            self._columns = self._read_columns()
        return super().count_samples()

    def _read_columns(self) -> list[Array]:
        images = _read_array(self._images_path)
        labels = _read_array(self._labels_path)
        if len(images) != len(labels):
            raise ValueError(
                f"{self._images_path} has {len(images)} rows, and {self._labels_path} has {len(labels)}"
            )
        if images.ndim < labels.ndim:
            raise ValueError(
                f"{self._images_path} has fewer axes than {self._labels_path}, so it may hold the labels: "
                "the images come first, as in idx(images, labels)"
            )
        return [images, labels]


def _read_array(path: str) -> Array:
    with open(path, "rb") as raw_file:
        file: BufferedIOBase = raw_file
        if raw_file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
            file = gzip.GzipFile(fileobj=raw_file)
        try:
            shape, dtype = _read_header(file, path)
            data = _read_data(file, path, shape, dtype.itemsize)
        except (struct.error, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or corrupt near byte {raw_file.tell()}: {error}") from None
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_header(file: BufferedIOBase, path: str) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
    """Return the shape and the dtype of the array in `file`."""
    magic, type_code, rank = struct.unpack(">HBB", file.read(4))
    if magic != 0 or type_code not in _DTYPES_BY_CODE or not 0 < rank <= _MAX_RANK:
        raise ValueError(
            f"{path} is not an IDX file: it doesn't start with two zero bytes, a type and a rank"
        )
    shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    return shape, np.dtype(_DTYPES_BY_CODE[type_code])


def _read_data(file: BufferedIOBase, path: str, shape: tuple[int, ...], item_bytes: int) -> bytearray:
    """Return the rest of `file`, which must have exactly the size of an array of `shape`."""
    expected_bytes = prod(shape) * item_bytes
    if expected_bytes > _MAX_DATA_BYTES:
        raise ValueError(
            f"{path} declares the shape {shape}, which exceeds the limit of {_MAX_DATA_BYTES // 2**30} GiB"
        )
    data = bytearray()  # not preallocated, because a corrupt header may declare any size
    while len(data) <= expected_bytes:
        block = file.read(_READ_BYTES)
        if not block:
            break
        data += block
    if len(data) == expected_bytes:
        return data
    problem = f"is truncated after {len(data)}" if len(data) < expected_bytes else "has more"
    raise ValueError(
        f"{path} should have {expected_bytes} bytes of data for the shape {shape}, but {problem}"
    )
