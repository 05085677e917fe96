"""Other libraries' datasets, through `source` and `per_worker`."""

import h5py
import numpy as np
import pytest

import stages as st
from tests.support.execution import run_epoch, run_until_error, to_builtin
from tests.support.scripts import build_script, run_python


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_source_hugging_face_dataset_equals_list_source(tmp_path, executor):
    # Runs in a subprocess because the library starts threads that never exit.
    script = build_script(f"""
        import datasets, sys

        datasets.disable_progress_bars()
        columns = {{"text": [f"row {{i}}" for i in range(50)], "ids": [[i, i + 1] for i in range(50)]}}
        datasets.Dataset.from_dict(columns).save_to_disk(sys.argv[1])
        data = datasets.load_from_disk(sys.argv[1])

        def read_batches(source, **options):
            pipeline = st.source(source, **options) | st.shuffle(8) | st.batch(16)
            return [(batch["text"], batch["ids"].tolist()) for batch in Loader(pipeline, workers=1)]

        for dataset in (data, data.with_format("numpy"), data.to_iterable_dataset()):
            print(read_batches(dataset, executor="{executor}") == read_batches(list(data)))
        print(len(Loader(st.source(data) | st.shuffle() | st.batch(16))))
    """)
    offline_environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    assert run_python("-c", script, tmp_path / "data", **offline_environment).split() == ["True"] * 3 + ["4"]


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_per_worker_hdf5_dataset_equals_arrays(tmp_path, executor):
    rows = np.arange(120, dtype="float32").reshape(40, 3)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = rows
    dataset = st.per_worker(lambda path: h5py.File(path)["rows"], tmp_path / "rows.h5")
    later_stages = st.shuffle() | st.batch(8)
    assert to_builtin(
        run_epoch(st.source(dataset, executor=executor) | later_stages, workers=2)
    ) == to_builtin(run_epoch(st.arrays(rows) | later_stages))


def test_source_open_hdf5_file_in_process_suggests_per_worker(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(4)
        assert run_epoch(st.source(file["rows"])) == [0, 1, 2, 3]
        assert "per_worker" in str(run_until_error(st.source(file["rows"], executor="process"), workers=1)[1])
