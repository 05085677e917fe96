"""Helpers for the record file workloads: 1 GiB of shards, and batches with bytes fields."""

import shutil
import zlib

import numpy as np

from benchmarks.outputs import Check, is_equal_unordered

SHARD_COUNT = 64
SHARD_BYTES = 2**24


def list_shard_names(count):
    return [f"shard-{index:02}" for index in range(count)]


def replicate_first_shard():
    first_name, *other_names = list_shard_names(SHARD_COUNT)
    for name in other_names:
        shutil.copyfile(first_name, name)


def convert_lists_to_arrays(batch):
    """Convert list fields to object arrays, as tf.data returns them. The consumer would copy a list of bytes."""
    return {
        name: np.fromiter(batch[name], object) if type(batch[name]) is list else batch[name]
        for name in sorted(batch)
    }


def compute_checksum(value):
    if isinstance(value, str):
        value = value.encode()
    return zlib.crc32(value)


def make_record_check(sample_count):
    def extract_rows(*fields):
        checksums = ([compute_checksum(value) for value in field] for field in fields)
        return zip(*checksums, strict=True)

    return Check("the same samples", extract_rows, is_equal_unordered, sample_count)
