"""Detection and decompression of gzip, zstd, bzip2 and xz files, and decompression of zlib."""

import importlib
import io
import re
from typing import NamedTuple

from stages.formats.zlib_reader import ZlibReader

# The longest signature, bzip2's. A valid file of any codec is at least this long.
_MAX_SIGNATURE_BYTES = 10


class _Codec(NamedTuple):
    name: str  # a module of the standard library's `compression` package
    signature_pattern: bytes
    suffixes: tuple[str, ...]


_CODECS = (
    _Codec("gzip", rb"\x1f\x8b\x08", (".gz", ".tgz", ".gzip")),
    _Codec("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", (".zst", ".zstd", ".tzst")),
    _Codec("bz2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", (".bz2",)),
    _Codec("lzma", rb"\xfd7zXZ\x00", (".xz",)),
)


def detect_compression(first_bytes: bytes, file_name: str) -> str | None:
    """Return the name of the codec whose signature starts `first_bytes`, or None for an uncompressed file.

    Raises:
        EOFError: `file_name` has a codec's suffix, and the file is too short to contain a signature.
    """
    for codec in _CODECS:
        if re.match(codec.signature_pattern, first_bytes):
            return codec.name
    if len(first_bytes) < _MAX_SIGNATURE_BYTES:
        for codec in _CODECS:
            if file_name.lower().endswith(codec.suffixes):
                raise EOFError(
                    f"the file has a {codec.name} suffix, but is truncated to {len(first_bytes)} bytes"
                )
    return None


def has_compression_suffix(file_name: str) -> bool:
    return any(file_name.lower().endswith(codec.suffixes) for codec in _CODECS)


def open_decompressed(raw: io.BufferedReader, codec_name: str) -> io.BufferedIOBase:
    """Return a stream of the decompressed content of `raw`, from its start."""
    raw.seek(0)
    if codec_name == "zlib":
        return io.BufferedReader(ZlibReader(raw))
    # Imported on use, because each codec is an optional part of a Python build.
    module = importlib.import_module(f"compression.{codec_name}")
    keywords = {}
    if codec_name == "zstd":  # the default limit of 128 MiB rejects the output of `zstd --long=31`
        parameter = module.DecompressionParameter.window_log_max
        keywords["options"] = {parameter: parameter.bounds()[1]}
    stream: io.BufferedIOBase = module.open(raw, **keywords)
    return stream
