"""Parses one `tf.train.Example` into a dict."""

from typing import Any

import numpy as np

from stages.formats.tfrecord.messages import build_message_classes

_NUMERIC_DTYPES = {"float_list": np.float32, "int64_list": np.int64}
_RAW_HINT = "pass raw=True, and parse the bytes in a map()"


def parse_example(record: bytes, list_features: frozenset[str]) -> dict[str, object]:
    """Return the features of `record`, sorted by name because writers use no fixed order."""
    messages = build_message_classes()
    try:
        example = messages.Example.FromString(record)
    except Exception as error:
        raise ValueError(f"the record is not a tf.train.Example ({error}): {_RAW_HINT}") from None
    if example.feature_lists or messages.UnknownFieldSet(example):
        raise ValueError(
            f"the record is a SequenceExample or another message, not a tf.train.Example: {_RAW_HINT}"
        )
    features = {entry.key: entry.value for entry in example.features.feature}
    return {name: convert_feature(name, features[name], name in list_features) for name in sorted(features)}


def convert_feature(name: str, feature: Any, as_list: bool) -> object:
    """Convert a `Feature` message to an array, `bytes` or None. `as_list` makes the last two a list."""
    kind = feature.WhichOneof("kind")
    if kind is None:
        return [] if as_list else None
    values = getattr(feature, kind).value
    if kind in _NUMERIC_DTYPES:
        return np.array(values, _NUMERIC_DTYPES[kind])
    if as_list:
        return values[:]
    if len(values) != 1:
        raise ValueError(
            f"expected one value in the bytes feature {name!r}, found {len(values)}: "
            f"pass lists={[name]} to get it as a list in every record"
        )
    return values[0]
