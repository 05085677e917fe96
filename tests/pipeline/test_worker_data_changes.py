"""In-place changes to large data between epochs reach the workers."""

import array
import os
from types import SimpleNamespace

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from pipeline.workers.snapshot.writer import SnapshotWriter

RECORD_COUNT = 3000


class SlotRecord:
    __slots__ = ("label",)

    def __init__(self):
        self.label = 0


class CopyingDataset:
    def __init__(self):
        self.records = [{"label": 0} for _ in range(RECORD_COUNT)]

    def __getstate__(self):
        return {"records": list(self.records)}


def set_label(record, label):
    record.label = label


# Each case has functions that create the data, read a label from it, and assign that label.
CASES = {
    "array": (lambda: np.zeros(100_000), lambda data: data[-1], lambda data, label: data.put(-1, label)),
    "fortran_array": (
        lambda: np.zeros((300, 400), order="F"),
        lambda data: data[200, 7],
        lambda data, label: data[200].put(7, label),
    ),
    "strided_array": (
        lambda: np.zeros((300, 400))[::2, 1:],
        lambda data: data[100, 7],
        lambda data, label: data[100].put(7, label),
    ),
    "object_array": (
        lambda: np.array([{"label": 0} for _ in range(RECORD_COUNT)]),
        lambda data: data[7]["label"],
        lambda data, label: data[7].update(label=label),
    ),
    "stdlib_array": (
        lambda: array.array("q", [0] * RECORD_COUNT),
        lambda data: data[7],
        lambda data, label: data.__setitem__(7, label),
    ),
    "numbers": (
        lambda: [0] * RECORD_COUNT,
        lambda data: data[7],
        lambda data, label: data.__setitem__(7, label),
    ),
    "tuples": (
        lambda: [(str(index), 0) for index in range(RECORD_COUNT)],
        lambda data: data[7][1],
        lambda data, label: data.__setitem__(7, ("7", label)),
    ),
    "dict_values": (
        lambda: dict.fromkeys(map(str, range(RECORD_COUNT)), 0),
        lambda data: data["7"],
        lambda data, label: data.update({"7": label}),
    ),
    "dicts": (
        lambda: [{"label": 0} for _ in range(RECORD_COUNT)],
        lambda data: data[-1]["label"],
        lambda data, label: data[-1].update(label=label),
    ),
    "nested_lists": (
        lambda: [("path", {"tags": [0]}) for _ in range(RECORD_COUNT)],
        lambda data: data[-1][1]["tags"][-1],
        lambda data, label: data[-1][1]["tags"].append(label),
    ),
    "small_arrays": (
        lambda: [np.zeros(2) for _ in range(RECORD_COUNT)],
        lambda data: data[-1][0],
        lambda data, label: data[-1].fill(label),
    ),
    "instances": (
        lambda: [SimpleNamespace(label=0) for _ in range(RECORD_COUNT)],
        lambda data: data[-1].label,
        lambda data, label: set_label(data[-1], label),
    ),
    "slots": (
        lambda: [SlotRecord() for _ in range(RECORD_COUNT)],
        lambda data: data[-1].label,
        lambda data, label: set_label(data[-1], label),
    ),
    "getstate": (
        CopyingDataset,
        lambda data: data.records[7]["label"],
        lambda data, label: data.records[7].update(label=label),
    ),
    "many_short_containers": (
        lambda: [[[0] for _ in range(60)] for _ in range(60)],
        lambda data: data[-1][-1][0],
        lambda data, label: data[-1][-1].insert(0, label),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("executor_name", ["process", "ProcessPoolExecutor"])
def test_workers_after_in_place_changes_read_current_values(executors, executor_name):
    datasets = {name: (create(), read) for name, (create, read, _) in CASES.items()}

    def read_labels(_):
        return {name: int(read(data)) for name, (data, read) in datasets.items()}

    pipeline = st.source(range(2)) | st.map(read_labels, executor=executors[executor_name])
    with Loader(pipeline, workers=2) as loader:
        for label in range(3):
            for name, (_, _, write) in CASES.items():
                write(datasets[name][0], label)
            assert list(loader) == [dict.fromkeys(CASES, label)] * 2


def test_workers_after_attributes_swap_names_read_current_values():
    settings = SimpleNamespace(width=1, height=2)
    pipeline = st.source([0]) | st.map(lambda _: settings.width, executor="process")
    with Loader(pipeline, workers=1) as loader:
        assert list(loader) == [1]
        vars(settings).clear()
        vars(settings).update(height=1, width=2)  # the same values, in the same order
        assert list(loader) == [2]


def test_workers_after_data_frame_assignment_read_current_value():
    frame = pytest.importorskip("pandas").DataFrame({"label": [0] * RECORD_COUNT, "path": "a"})
    pipeline = st.source([7]) | st.map(lambda row: (frame["label"][row], os.getpid()), executor="process")
    with Loader(pipeline, workers=1) as loader:
        [(label, worker_id)] = loader
        assert label == 0
        frame.loc[7, "label"] = 1
        assert list(loader) == [(1, worker_id)]


def test_dump_changes_for_one_element_and_one_record_is_small():
    data = {name: create() for name, (create, _, _) in CASES.items()}
    writer = SnapshotWriter(data, tracks_changes=True)
    writer.dump_snapshot()
    assert writer.dump_changes() is None
    data["array"][0] = 1
    data["dicts"][7]["tags"] = []
    assert sum(map(len, writer.dump_changes())) < data["array"].nbytes / 10
    data["dicts"][7]["tags"].append("added to a new list")
    assert b"added to a new list" in writer.dump_changes()[0]
    assert writer.dump_changes() is None
