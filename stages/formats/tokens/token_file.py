"""One local file of tokens: finding where its tokens are and their dtype, and mapping them into memory."""

import mmap
import os
import struct
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import ByteArray, IntArray
from stages.formats.change_detector import check_mapped_file, read_file_version
from stages.formats.tokens.megatron import MegatronIndex

type TokenArray = NDArray[np.integer]
type TokenDtype = np.dtype[np.integer]

# llm.c and modded-nanogpt write 256 int32 before the tokens: a magic number, a version, the token count and zeros.
_LLM_C_HEADER = struct.Struct("<iii1012x")
_LLM_C_MAGIC = 20240520


class _MappedFile:
    """A file that each process maps on first use. It must stay as it was when the pipeline was built."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._version = read_file_version(path)
        self._contents: ByteArray | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_contents": None}

    def get_contents(self) -> ByteArray:
        """Return the file's bytes. Raise OSError if it has changed."""
        check_mapped_file(self.path, self._version)
        if self._contents is None:
            self._contents = _map_file(self.path)
        return self._contents


def _map_file(path: str) -> ByteArray:
    if not os.path.getsize(path):
        return np.empty(0, np.uint8)
    with open(path, "rb") as file:
        # Without `trackfd`, a mapping holds no file descriptor.
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False), np.uint8)


class TokenFile:
    """A `.npy` file, a `.bin` file with the Megatron index `index_path`, or a flat file of `dtype`."""

    def __init__(self, path: str, index_path: str | None, dtype: TokenDtype | None) -> None:
        self.name = path
        self._data_file = _MappedFile(os.path.abspath(path))
        self._index_file = None
        file_bytes = os.path.getsize(path)
        if index_path is None:
            with open(path, "rb") as file:
                self.dtype, self._header_bytes = _read_header(file, path, file_bytes, dtype)
        else:
            self._index_file = _MappedFile(os.path.abspath(index_path))
            index = self._open_index()
            self.dtype = index.dtype
            self._header_bytes = 0
            if file_bytes != index.data_bytes:
                raise ValueError(
                    f"{path} has {file_bytes} bytes, but {index_path} describes {index.data_bytes}: "
                    "one of them is truncated or corrupt, or they are from different datasets"
                )
        if dtype is not None and dtype.name != self.dtype.name:
            raise ValueError(f"{path} stores {self.dtype.name}, not dtype={dtype.name}: omit dtype")
        self.token_count, extra_bytes = divmod(file_bytes - self._header_bytes, self.dtype.itemsize)
        if extra_bytes:
            raise ValueError(
                f"{path} has {file_bytes} bytes, which is not a whole number of {self.dtype.name} tokens: "
                "it is truncated, or dtype is not its stored type"
            )

    def count_documents(self) -> int:
        """Validate the whole Megatron index, and return its document count."""
        index = self._open_index()
        index.validate_documents()
        return index.document_count

    def read_documents(self, document_indices: IntArray) -> list[TokenArray]:
        index = self._open_index()
        starts = index.get_document_starts(document_indices).tolist()
        stops = index.get_document_starts(document_indices + 1).tolist()
        tokens = self.map_tokens()
        return [tokens[start:stop].copy() for start, stop in zip(starts, stops, strict=True)]

    def map_tokens(self) -> TokenArray:
        """Return all tokens, as a read-only view of the file."""
        return self._data_file.get_contents()[self._header_bytes :].view(self.dtype)

    def _open_index(self) -> MegatronIndex:
        if self._index_file is None:
            raise ValueError(
                f"{self.name} has no Megatron .idx file that marks its documents: pass length to read windows"
            )
        return MegatronIndex(self._index_file.get_contents(), self._index_file.path)


def _read_header(
    file: BinaryIO, path: str, file_bytes: int, dtype: TokenDtype | None
) -> tuple[TokenDtype, int]:
    """Return the stored dtype of a file without a Megatron index, and the byte offset of its first token."""
    prefix = file.read(_LLM_C_HEADER.size)
    if prefix.startswith(np.lib.format.MAGIC_PREFIX):
        file.seek(0)
        return _read_npy_header(file, path, file_bytes), file.tell()
    if dtype is None:
        raise ValueError(
            f"{path} has neither a .npy header nor a Megatron .idx file: pass its stored type, "
            'such as dtype="uint16"'
        )
    if len(prefix) < _LLM_C_HEADER.size:
        return dtype, 0
    magic, _, token_count = _LLM_C_HEADER.unpack(prefix)
    if magic != _LLM_C_MAGIC:
        return dtype, 0
    if file_bytes != _LLM_C_HEADER.size + token_count * dtype.itemsize:
        raise ValueError(
            f"{path} has an llm.c header for {token_count} tokens, which does not match its {file_bytes} bytes: "
            f"it is truncated, or dtype={dtype.name} is not its stored type"
        )
    return dtype, _LLM_C_HEADER.size


def _read_npy_header(file: BinaryIO, path: str, file_bytes: int) -> TokenDtype:
    """Return the dtype of a `.npy` file, and leave `file` at its first token."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"{path} has a corrupt .npy header: {error}") from None
    if dtype.kind not in "iu":
        raise ValueError(f"{path} stores {dtype}, but tokens must be integers")
    if len(shape) != 1:
        raise ValueError(
            f"{path} has the shape {shape}, but tokens must be one-dimensional: "
            'read its rows with arrays(np.load(path, mmap_mode="r"))'
        )
    expected_bytes = file.tell() + shape[0] * dtype.itemsize
    if file_bytes != expected_bytes:
        raise ValueError(
            f"{path} is truncated or corrupt: its header implies {expected_bytes} bytes, but it has {file_bytes}"
        )
    return dtype
