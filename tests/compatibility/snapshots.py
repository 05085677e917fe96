"""Values recorded from a release, which every later release must reproduce.

To add a case, run its test with `HEADRACE_RECORD_SNAPSHOTS=1` and without xdist. Only missing entries are
recorded. Never edit an existing entry: users' caches, checkpoints and experiments depend on it.
"""

import json
import lzma
import os
from copy import deepcopy
from functools import cache
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")


def to_json_value(value):
    """Convert arrays, tensors and tuples in `value` to lists."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


@cache
def read_entries(path):
    if not path.exists():
        return {}
    content = path.read_bytes()
    if path.suffix == ".xz":
        content = lzma.decompress(content)
    return json.loads(content)


def write_entries(path, entries):
    lines = [f"{json.dumps(case)}: {json.dumps(value)}" for case, value in entries.items()]
    content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if path.suffix == ".xz":
        content = lzma.compress(content)
    path.write_bytes(content)


def load_snapshot(group, case, record, *, suffix=".json"):
    """Return entry `case` of `data/<group><suffix>`. In recording mode, `record()` supplies a missing entry."""
    path = DATA_DIRECTORY / f"{group}{suffix}"
    entries = read_entries(path)
    if case not in entries and os.environ.get("HEADRACE_RECORD_SNAPSHOTS"):
        entries[case] = to_json_value(record())
        write_entries(path, entries)
    assert case in entries, f"{path.name} has no entry {case!r}: record it with HEADRACE_RECORD_SNAPSHOTS=1"
    return deepcopy(entries[case])


def assert_matches_snapshot(group, case, actual):
    expected = load_snapshot(group, case, lambda: actual)
    actual = to_json_value(actual)
    assert actual == expected, f"{case}: got {actual}, but the release gave {expected}"
