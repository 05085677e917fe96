import gzip
import random
from compression import zstd
from functools import partial

import pytest

import stages as st
from pipeline import Loader
from stages.formats.base import BLOCK_BYTES
from tests.support.execution import resume_epoch, run_epoch, save_state
from tests.support.record_files import (
    encode_tar,
    encode_tfrecord,
    flip_bits,
    read_shards_skipping_errors,
    write_shards,
)

COMPRESSORS_BY_SUFFIX = {
    ".gz": partial(gzip.compress, mtime=0),
    ".zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}
pytestmark = [
    pytest.mark.parametrize("suffix", COMPRESSORS_BY_SUFFIX),
    pytest.mark.parametrize("source_name", ["tar", "tfrecord"]),
]


def make_file_content(source_name, count, record_size):
    """Return the file's bytes, its expected samples, and the keyword arguments for the source."""
    records = [random.Random(index).randbytes(record_size) for index in range(count)]
    if source_name == "tfrecord":
        return encode_tfrecord(records), records, {"raw": True}
    samples = [{"__key__": str(index), "x": record} for index, record in enumerate(records)]
    return encode_tar((f"{sample['__key__']}.x", sample["x"]) for sample in samples), samples, {}


def compress_in_frames(data, suffix):
    return b"".join(map(COMPRESSORS_BY_SUFFIX[suffix], [data[:30], b"", data[30:]]))


def test_decompression_without_suffix_detects_codec_and_joins_frames(tmp_path, source_name, suffix):
    data, samples, arguments = make_file_content(source_name, 30, 50_000)
    paths = write_shards(tmp_path, COMPRESSORS_BY_SUFFIX[suffix](data), compress_in_frames(data, suffix))
    assert run_epoch(getattr(st, source_name)(paths, **arguments)) == samples * 2


def test_decompression_truncated_at_any_offset_reports_path_and_offset(tmp_path, source_name, suffix):
    data, expected, arguments = make_file_content(source_name, 3, 20)
    data = compress_in_frames(data, suffix)
    paths = write_shards(tmp_path, *(data[:offset] for offset in range(len(data))), suffix=suffix)
    samples, errors = read_shards_skipping_errors(source_name, paths, **arguments)
    assert all(sample in expected for sample in samples)
    assert all(path in error and "byte" in error for path, error in zip(paths, errors, strict=True))


def test_decompression_with_flipped_bit_raises_or_returns_same_samples(tmp_path, source_name, suffix):
    data, expected, arguments = make_file_content(source_name, 3, 20)
    data = COMPRESSORS_BY_SUFFIX[suffix](data)
    paths = write_shards(tmp_path, *(flip_bits(data, offset) for offset in range(len(data))), suffix=suffix)
    errors = read_shards_skipping_errors(source_name, paths, **arguments)[1]
    assert all("byte" in error for error in errors)
    undetected_paths = [path for path in paths if not any(path in error for error in errors)]
    assert len(undetected_paths) < 12  # No checksum covers some bytes, such as the gzip timestamp.
    readable_paths = [*undetected_paths, *write_shards(tmp_path, data)]
    actual = run_epoch(getattr(st, source_name)(readable_paths, **arguments))
    assert actual == expected * (len(undetected_paths) + 1)


def test_decompression_resumed_at_every_step_yields_remaining_samples(tmp_path, source_name, suffix):
    record_size = {"tar": 200_000, "tfrecord": BLOCK_BYTES // 5}[source_name]
    data, expected, arguments = make_file_content(source_name, 8, record_size)
    pipeline = getattr(st, source_name)(write_shards(tmp_path, compress_in_frames(data, suffix)), **arguments)
    with Loader(pipeline) as loader:
        states = [save_state(loader) for _ in loader]
    assert [resume_epoch(pipeline, state) for state in states] == [
        expected[consumed_count:] for consumed_count in range(1, 9)
    ]
