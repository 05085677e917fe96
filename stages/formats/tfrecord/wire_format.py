"""Locates the features of many serialized `tf.train.Example` records at once, with numpy.

Only the encoding that protobuf libraries write is recognized: each field once, in the order of field numbers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.tfrecord.spans import ByteSpans, view_at_each_offset

# The tags of the length-delimited fields with these numbers.
FIELD_1_TAG = 0x0A
FIELD_2_TAG = 0x12
FIELD_3_TAG = 0x1A
_MAX_SHORT_VARINT_BYTES = 4
_MAX_NAME_BYTES = 256  # bounds the padded copy of the names
_WORD_BYTES = 8
# Row `n` selects the first `n` bytes of a name.
_WORD_MASKS = (np.tri(_MAX_NAME_BYTES + 1, _MAX_NAME_BYTES, -1, np.uint8) * 0xFF).view("<u8")
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class Fields(NamedTuple):
    """Length-delimited fields: their tags, and the offsets of their contents."""

    tags: NDArray[np.uint8]
    starts: IntArray
    ends: IntArray

    def match_all(self, tag: int, ends: IntArray) -> bool:
        """Return whether every field has `tag`, and ends at its element of `ends`."""
        return bool(((self.tags == tag) & (self.ends == ends)).all())


def read_fields(buffer: ByteBuffer, offsets: IntArray) -> Fields:
    """Decode the tag and varint length at each of `offsets`. A field of 256 MiB or more gets the tag 0.

    A field whose header is not within `buffer` ends after it, and is otherwise undefined.
    """
    data = np.frombuffer(buffer, np.uint8)  # gathering bytes is faster than gathering unaligned words
    tags = data.take(offsets, mode="clip")
    length_bytes = data.take(offsets + 1, mode="clip")
    lengths = length_bytes.astype(np.int64)
    starts = offsets + 2
    for shift in range(7, 7 * _MAX_SHORT_VARINT_BYTES, 7):
        if length_bytes.max() < 0x80:
            return Fields(tags, starts, starts + lengths)
        continuation_bits = length_bytes >> 7
        length_bytes = data.take(starts, mode="clip") * continuation_bits
        lengths += np.subtract(length_bytes, continuation_bits, dtype=np.int64) << shift
        starts += continuation_bits
    return Fields(tags * (length_bytes < 0x80), starts, starts + lengths)


def decode_short_varints(payloads: ByteSpans) -> tuple[NDArray[np.int64], IntArray] | None:
    """Return the packed varints of all `payloads`, and the count in each.

    Return None if there are none, or if one is truncated or is not between 0 and 2**28 - 1.
    """
    data = payloads.concatenate()
    payload_ends = np.cumsum(payloads.ends - payloads.starts)
    padded = np.zeros(len(data) + _MAX_SHORT_VARINT_BYTES, np.uint8)
    padded[1 : len(data) + 1] = data  # `padded[i]` precedes `data[i]`
    if not len(data) or padded[payload_ends].max() >= 0x80:
        return None
    starts = np.flatnonzero(padded[: len(data)] < 0x80)
    words = view_at_each_offset(padded[1:], "<u4").take(starts)
    # The operations are in place, so that the arrays stay in the CPU cache.
    bits = ~words
    bits &= 0x80808080  # the lowest set bit is in the varint's last byte
    if not bits.min():
        return None
    bits -= 1
    words &= bits
    # Remove the continuation bits: join the bytes in pairs, and then the pairs.
    for shift, low_mask, high_mask in [(1, 0x007F007F, 0x3F803F80), (2, 0x3FFF, 0x0FFFC000)]:
        np.right_shift(words, shift, out=bits)
        bits &= high_mask
        words &= low_mask
        words |= bits
    return words.astype(np.int64), np.diff(starts.searchsorted(payload_ends), prepend=0)


def find_features(records: ByteSpans) -> dict[str, ByteSpans] | None:
    """Return each record's serialized `Feature` by sorted name, or None if names differ or repeat."""
    buffer = records.buffer
    entries = _find_map_entries(records)
    if entries is None:
        return None
    keys = read_fields(buffer, entries.starts)
    values = read_fields(buffer, keys.ends)
    if (keys.tags != FIELD_1_TAG).any() or not values.match_all(FIELD_2_TAG, entries.ends):
        return None
    names = ByteSpans(buffer, keys.starts[:, 0], keys.ends[:, 0]).to_list()
    if not all(names):
        return None
    name_indices = _find_name_indices(buffer, keys)
    if name_indices is None:
        return None
    destinations = name_indices * len(records) + np.arange(len(records))
    sources = np.full(destinations.shape, -1)
    sources.put(destinations, np.arange(destinations.size))
    if sources.min() < 0:
        return None
    starts = values.starts.take(sources)
    ends = values.ends.take(sources)
    return {
        names[index].decode(): ByteSpans(buffer, starts[index], ends[index])
        for index in sorted(range(len(names)), key=names.__getitem__)
    }


def _find_map_entries(records: ByteSpans) -> Fields | None:
    """Return the entries of the feature maps, with a column for each record, or None if their counts differ."""
    feature_maps = read_fields(records.buffer, records.starts)
    if not feature_maps.match_all(FIELD_1_TAG, records.ends):
        return None
    entries = []
    offsets = feature_maps.starts
    while offsets[0] < records.ends[0]:
        entry = read_fields(records.buffer, offsets)
        if (entry.tags != FIELD_1_TAG).any():
            return None
        entries.append(entry)
        offsets = entry.ends
    if not entries or (offsets != records.ends).any():
        return None
    return Fields(*map(np.array, zip(*entries, strict=True)))


def _find_name_indices(buffer: ByteBuffer, keys: Fields) -> IntArray | None:
    """Return the row in which the first column has each of `keys`, or None if it does not have one of them.

    Strings compare slowly in numpy, so the keys are looked up by a hash, and then compared as 64-bit words.
    """
    lengths = keys.ends - keys.starts
    max_length = int(lengths.max())
    if max_length > _MAX_NAME_BYTES:
        return None
    word_count = -(-max_length // _WORD_BYTES)
    prefixes = ByteSpans(buffer, keys.starts.ravel(), keys.ends.ravel()).read_prefixes(
        word_count * _WORD_BYTES
    )
    words = prefixes.view("<u8").reshape(*lengths.shape, word_count)
    words &= _WORD_MASKS[: max_length + 1, :word_count].take(lengths, axis=0)
    hashes = lengths.astype(np.uint64)
    for index in range(word_count):
        hashes *= _HASH_MULTIPLIER
        hashes ^= words[..., index]
    order = hashes[:, 0].argsort()
    name_indices: IntArray = order.take(hashes[order[:-1], 0].searchsorted(hashes))
    for values in (lengths, words):
        if (values[:, 0].take(name_indices, axis=0) != values).any():
            return None
    return name_indices
