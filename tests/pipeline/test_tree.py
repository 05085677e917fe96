"""Nested samples: every traversal agrees on what a container is, and preserves its type."""

import collections
import dataclasses
import types
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest

import stages as st
from pipeline.data.copying import copy_sample, estimate_nbytes
from pipeline.util.tree import iter_leaves, map_leaves_with_path, replace_field
from tests.support.execution import run_epoch, run_epochs

Point = collections.namedtuple("Point", "x")


@dataclasses.dataclass(frozen=True)
class Record:
    x: object


class Encoding(collections.UserDict):
    """Like transformers' BatchEncoding: a UserDict with an extra attribute."""

    def __init__(self, data=None, sequence_count=1):
        super().__init__(data)
        self.sequence_count = sequence_count


class ReadOnlyMapping(Mapping):
    __slots__ = ("label", "storage")

    def __init__(self, label, storage):
        self.label = label
        self.storage = storage

    def __getitem__(self, key):
        return self.storage[key]

    def __iter__(self):
        return iter(self.storage)

    def __len__(self):
        return len(self.storage)


class WritableMapping(ReadOnlyMapping, MutableMapping):
    def __setitem__(self, key, value):
        self.storage[key] = value

    def __delitem__(self, key):
        del self.storage[key]


class AttributeMapping(Mapping):
    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return len(vars(self))


class ReadOnlyDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


MAPPING_FACTORIES = {
    "dict": lambda value: {"x": value},
    "OrderedDict": lambda value: collections.OrderedDict(x=value),
    "defaultdict": lambda value: collections.defaultdict(list, x=value),
    "read-only dict": lambda value: ReadOnlyDict(x=value),
    "UserDict": lambda value: Encoding({"x": value}),
    "ChainMap": lambda value: collections.ChainMap({}, {"x": value}),
    "mappingproxy": lambda value: types.MappingProxyType({"x": value}),
    "custom read-only": lambda value: ReadOnlyMapping("label", {"x": value}),
    "custom writable": lambda value: WritableMapping("label", {"x": value}),
    "attributes": AttributeMapping,
}
STRUCTURE_FACTORIES = MAPPING_FACTORIES | {
    "tuple": lambda value: (value,),
    "namedtuple": Point,
    "dataclass": Record,
}
CONTAINER_FACTORIES = STRUCTURE_FACTORIES | {
    "list": lambda value: [value],
    "deque": lambda value: collections.deque([value], maxlen=3),
    "UserList": lambda value: collections.UserList([value]),
}


def get_child(container):
    if isinstance(container, Mapping):
        return container["x"]
    if isinstance(container, Record):
        return container.x
    return container[0]


def make_refilling_function(make_container):
    buffer = np.empty(2, "int64")

    def refill_buffer(number):
        buffer[:] = number
        return make_container(buffer)

    return refill_buffer


@pytest.mark.parametrize("name", CONTAINER_FACTORIES)
def test_map_with_refilled_array_in_container_yields_distinct_samples_of_same_type(name):
    make_container = CONTAINER_FACTORIES[name]
    samples = run_epoch(st.source(range(4)) | st.map(make_refilling_function(make_container)))
    assert [get_child(sample)[0] for sample in samples] == [0, 1, 2, 3]
    assert {type(sample) for sample in samples} == {type(make_container(0))}


@pytest.mark.parametrize("name", STRUCTURE_FACTORIES)
@pytest.mark.parametrize("pad", [None, 0])
def test_batch_with_refilled_array_in_container_has_distinct_rows_and_same_type(name, pad):
    make_container = STRUCTURE_FACTORIES[name]
    pipeline = st.source(range(4)) | st.map(make_refilling_function(make_container)) | st.batch(4, pad=pad)
    (batch,) = run_epoch(pipeline)
    assert get_child(batch)[:, 0].tolist() == [0, 1, 2, 3]
    assert type(batch) is type(make_container(0))
    assert [type(sample) for sample in run_epoch(pipeline | st.unbatch())] == [type(batch)] * 4


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_map_mutating_user_dict_leaves_source_unchanged(executor):
    def increment_field(sample):
        sample["x"] += 1
        return sample["x"]

    pipeline = st.source([collections.UserDict(x=0)]) | st.map(increment_field, executor=executor)
    assert run_epochs(pipeline, 3, workers=1) == [[1]] * 3


@pytest.mark.parametrize("name", CONTAINER_FACTORIES)
def test_map_leaves_with_path_on_container_keeps_type_and_input(name):
    array = np.zeros(1)
    container = CONTAINER_FACTORIES[name](array)
    result = map_leaves_with_path(lambda path, leaf: path, {"outer": container})["outer"]
    assert type(result) is type(container)
    assert get_child(result) in [("outer", "x"), ("outer", 0)]
    assert get_child(container) is array


@pytest.mark.parametrize("name", MAPPING_FACTORIES)
def test_replace_field_on_mapping_keeps_type_and_input(name):
    mapping = MAPPING_FACTORIES[name](1)
    result = replace_field(mapping, "x", 2)
    assert (type(result), result["x"], mapping["x"]) == (type(mapping), 2, 1)


@pytest.mark.parametrize("name", MAPPING_FACTORIES)
def test_collate_mappings_with_lengths_adds_field_and_keeps_type(name):
    samples = [MAPPING_FACTORIES[name](tokens) for tokens in ([1], [2, 3])]
    batch = st.collate(samples, pad=0, lengths=True)
    assert type(batch) is type(samples[0])
    assert {key: batch[key].tolist() for key in batch} == {"x": [[1, 0], [2, 3]], "x_lengths": [1, 2]}
    assert dict(samples[0]) == {"x": [1]}


def test_copy_sample_of_container_keeps_extra_attributes():
    assert copy_sample(Encoding({"x": 1}, sequence_count=2)).sequence_count == 2
    assert copy_sample(ReadOnlyMapping("label", {"x": 1})).label == "label"
    assert copy_sample(collections.deque([1], maxlen=3)).maxlen == 3


def test_copy_sample_of_file_backed_mapping_returns_same_object(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.zeros(2))
    with np.load(tmp_path / "arrays.npz") as archive:
        assert copy_sample({"archive": archive})["archive"] is archive


def test_iter_leaves_on_list_yields_it_as_one_leaf():
    assert list(iter_leaves({"a": ([1, 2], Record(3))})) == [(("a", 0), [1, 2]), (("a", 1, "x"), 3)]


@pytest.mark.parametrize("name", CONTAINER_FACTORIES)
def test_estimate_nbytes_of_container_counts_its_array(name):
    assert estimate_nbytes(CONTAINER_FACTORIES[name](np.zeros(10_000, "uint8"))) == 10_000


def test_estimate_nbytes_of_cyclic_dataclass_terminates():
    record = Record([])
    record.x.append(record)
    assert estimate_nbytes(record) > 0
