"""Encoders for tar and TFRecord files, and a reader that skips corrupt records."""

import io
import struct
import tarfile

import google_crc32c

import stages as st


def encode_tar(members, format=tarfile.PAX_FORMAT):
    """Return a tar archive of `members`, each (name, content) or (name, content, TarInfo attributes)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, content, *attributes in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            for attribute, value in dict(*attributes).items():
                setattr(info, attribute, value)
            archive.addfile(info, io.BytesIO(content))
        end_offset = archive.offset + 1024
    return buffer.getvalue()[:end_offset]


def append_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def encode_tfrecord(records):
    return b"".join(
        append_checksum(struct.pack("<Q", len(record))) + append_checksum(record) for record in records
    )


def encode_varint(value):
    value %= 2**64
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(field_number, content):
    return encode_varint(field_number << 3 | 2) + encode_varint(len(content)) + content


def encode_feature(values):
    """Encode a list of bytes, floats or integers (the type of an empty list). A `bytes` is returned as is."""
    match values:
        case bytes():
            return values
        case [bytes(), *_]:
            return encode_field(1, b"".join(encode_field(1, value) for value in values))
        case [float(), *_]:
            return encode_field(2, encode_field(1, struct.pack(f"<{len(values)}f", *values)))
    return encode_field(3, encode_field(1, b"".join(map(encode_varint, values))) if values else b"")


def encode_example(features):
    entries = (
        encode_field(1, name.encode()) + encode_field(2, encode_feature(values))
        for name, values in features.items()
    )
    return encode_field(1, b"".join(encode_field(1, entry) for entry in entries))


def write_shards(directory, *contents, suffix=""):
    paths = [directory / f"{index:05}{suffix}" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return [str(path) for path in paths]


def read_shards_skipping_errors(source, paths, **arguments):
    """Return the samples and the error messages of the source stage named `source`."""
    # Workers import this module through the catalog, and need neither pytest nor the engine.
    from tests.support.execution import run_epoch

    errors = []
    pipeline = getattr(st, source)(paths, on_error=errors.append, max_failures=10**6, **arguments)
    return run_epoch(pipeline), [str(error) for error in errors]


def flip_bits(data, offset, bits=0x10):
    return data[:offset] + bytes([data[offset] ^ bits]) + data[offset + 1 :]
