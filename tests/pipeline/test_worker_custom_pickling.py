"""Changes between epochs reach the workers' copies of objects that customize their pickling."""

import array
import copy
import random
import time
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from io import BytesIO
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from pipeline.workers.snapshot.writer import SnapshotWriter


class Labels:
    def __init__(self, config=None):
        self.config = copy.deepcopy(config) or SimpleNamespace(labels=[0])

    def read_label(self):
        return self.config.labels[0]

    def write_label(self, label):
        self.config.labels[0] = label


class ShallowState(Labels):
    def __getstate__(self):
        return self.__dict__.copy()


class DeepState(Labels):
    def __getstate__(self):
        return copy.deepcopy(self.__dict__)


class CopyingSetstate(Labels):
    def __setstate__(self, state):
        self.config = copy.deepcopy(state["config"])


class WrappedState(Labels):
    def __getstate__(self):
        return SimpleNamespace(config=self.config)

    def __setstate__(self, state):
        self.config = state.config


class TimestampedState(Labels):
    def __getstate__(self):
        return {"config": self.config, "time": time.perf_counter_ns()}


class ConstructorArguments(Labels):
    def __reduce__(self):
        return type(self), (self.config,)


class LambdaConstructor(Labels):
    def __reduce_ex__(self, protocol):
        label = self.read_label()
        return lambda: Labels(SimpleNamespace(labels=[label])), ()


class SlotState:
    __slots__ = ("config",)
    __init__ = Labels.__init__
    read_label = Labels.read_label
    write_label = Labels.write_label

    def __getstate__(self):
        return (self.config.labels[0],)

    def __setstate__(self, state):
        self.config = SimpleNamespace(labels=list(state))


class UnsetSlot:
    __slots__ = ("label",)


@dataclass(frozen=True, slots=True)
class FrozenRecord:
    labels: list


class RecordTotal:
    def __init__(self, records):
        self.records = records

    def __setstate__(self, state):
        self.records = state["records"]
        self.total = sum(record["label"] for record in self.records)


def create_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))


def read_first(data):
    return data[0]


def write_first(data, label):
    data[0] = label


def read_attribute(data):
    return getattr(data, "label", 0)


def write_attribute(data, label):
    data.label = label


def write_cell(frame, label):
    frame.loc[0, "label"] = label


LABEL_CLASSES = [
    *(ShallowState, DeepState, CopyingSetstate, WrappedState, TimestampedState),
    *(ConstructorArguments, LambdaConstructor, SlotState),
]
# Each case has functions that create the data, read a label from it, and assign that label.
CASES = {cls.__name__: (cls, Labels.read_label, Labels.write_label) for cls in LABEL_CLASSES} | {
    "unset_slot": (UnsetSlot, read_attribute, write_attribute),
    "frozen_dataclass": (
        lambda: FrozenRecord([0]),
        lambda data: data.labels[0],
        lambda data, label: write_first(data.labels, label),
    ),
    "deque": (lambda: deque([0]), read_first, write_first),
    "defaultdict": (lambda: defaultdict(int), lambda data: data.get(0, 0), write_first),
    "ordered_dict": (lambda: OrderedDict({0: 0}), read_first, write_first),
    "ordered_dict_attribute": (OrderedDict, read_attribute, write_attribute),
    "array": (lambda: array.array("q", [0]), read_first, write_first),
    "bytes_io": (BytesIO, lambda data: len(data.getvalue()), lambda data, _: data.write(b"a")),
    "mapping_proxy": (
        lambda: MappingProxyType({0: [0]}),
        lambda data: data[0][0],
        lambda data, label: write_first(data[0], label),
    ),
    "builtin_method": (
        lambda: {0: 0}.get,
        lambda get: get(0),
        lambda get, label: write_first(get.__self__, label),
    ),
    "image": (
        lambda: pytest.importorskip("PIL.Image").new("L", (2, 2)),
        lambda image: image.getpixel((0, 0)),
        lambda image, label: image.putpixel((0, 0), label),
    ),
    "pandas_frame": (
        lambda: pytest.importorskip("pandas").DataFrame({"label": [0], "path": "a"}),
        lambda frame: frame["label"][0],
        write_cell,
    ),
    "pandas_array": (lambda: pytest.importorskip("pandas").array([0]), read_first, write_first),
    "polars_series": (lambda: pytest.importorskip("polars").Series([0]), read_first, write_first),
    "tokenizer": (
        create_tokenizer,
        lambda tokenizer: tokenizer.to_str().count("<label"),
        lambda tokenizer, label: tokenizer.add_tokens([f"<label{label}>"]),
    ),
}


def create_writer(value):
    writer = SnapshotWriter(value, tracks_changes=True)
    writer.dump_snapshot()
    return writer


def create_loader(read_value):
    return Loader(st.source([0]) | st.map(lambda _: read_value(), executor="process"), workers=1)


@pytest.mark.slow
def test_workers_after_one_in_place_change_per_epoch_read_current_values():
    datasets = {name: (create(), read) for name, (create, read, _) in CASES.items()}
    expected = dict.fromkeys(CASES, 0)
    with create_loader(lambda: {name: int(read(data)) for name, (data, read) in datasets.items()}) as loader:
        assert list(loader) == [expected]
        for name, (_, _, write) in CASES.items():
            for label in (1, 2):
                write(datasets[name][0], label)
                expected[name] = label
                assert list(loader) == [expected]


@pytest.mark.parametrize("name", CASES)
def test_dump_changes_for_unchanged_object_returns_none(name):
    create, read, _ = CASES[name]
    data = create()
    writer = create_writer(data)
    read(data)
    assert writer.dump_changes() is None


def test_setstate_after_change_to_shared_record_runs_again():
    records = [{"label": 0} for _ in range(300)]
    data = [records, RecordTotal(records.copy())]
    with create_loader(lambda: data[1].total) as loader:
        assert list(loader) == [0]
        records[7]["label"] = 5
        assert list(loader) == [5]


def test_dump_changes_after_random_draws_returns_none():
    generators = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
    writer = create_writer(generators)
    for generator in generators:
        generator.random()
    assert writer.dump_changes() is None


def test_workers_with_custom_pickling_rebuild_per_worker_objects_only_after_reduced_object_changes():
    patched = CopyingSetstate()
    reduced = ConstructorArguments()

    def create_function():
        creation_time = time.perf_counter_ns()
        return lambda _: creation_time

    pipeline = (
        st.source([0])
        | st.map(st.per_worker(create_function), executor="process")
        | st.map(lambda creation_time: (creation_time, patched.read_label(), reduced.read_label()))
    )
    with Loader(pipeline, workers=1) as loader:
        [(creation_time, *_)] = loader
        assert list(loader) == [(creation_time, 0, 0)]
        patched.write_label(1)
        assert list(loader) == [(creation_time, 1, 0)]
        reduced.write_label(2)
        [(_, *labels)] = loader
        assert labels == [1, 2]
