"""Test data, contenders and targets that the table and text format workloads share."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.consumer import EpochFn
from benchmarks.outputs import Check
from benchmarks.targets import Result, Results, Target, expect_speedup
from benchmarks.workload import Workload

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline import Pipeline

FILE_COUNT = 32
BATCH_SIZE = 1024
DATASETS_ARROW = "datasets with Arrow batches converted by hand"
PYARROW_READ = "bare pyarrow read, which makes no batches"


def make_sentences(rng: np.random.Generator, count: int, mean_word_count: int) -> list[str]:
    """Return `count` sentences that average `mean_word_count` words of seven bytes."""
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    vocabulary = np.array(["".join(rng.choice(letters, rng.integers(2, 11))) for _ in range(5000)], object)
    lengths = rng.integers(mean_word_count // 2, mean_word_count * 3 // 2 + 1, count)
    return [" ".join(row) for row in np.split(rng.choice(vocabulary, lengths.sum()), lengths.cumsum()[:-1])]


def make_document_table(count: int) -> pa.Table:
    """Return a table of `count` rows of about 550 bytes each."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    numeric_columns = {
        "id": np.arange(count),
        "label": rng.integers(1000, size=count),
        "time": rng.integers(2**40, size=count),
    }
    return pa.table(numeric_columns | {"text": make_sentences(rng, count, 72)})


def _convert_to_batch(table: pa.Table) -> object:
    import pyarrow as pa

    fields = {
        name: column.to_numpy() if pa.types.is_integer(column.type) else column.to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    if len(fields) == 1:
        return (fields["text"],)
    return fields


def _make_target(peer: str) -> Target:
    def compute_ratio(ours: Result, results: Results) -> float:
        return ours.median / min(2 * results[peer].median, 0.85 * results[PYARROW_READ].median)

    return Target(f"2x {peer}, or 85% of the bare read", compute_ratio, "{:.2f} of that", min_value=1)


def make_table_workload(
    description: str,
    rows_per_file: int,
    write_file: Callable[[str], None],
    build_source: Callable[[list[str]], Pipeline],
    read_table: Callable[[str], pa.Table],
    builder: str,
    speedup: float | None = None,
    **settings: object,
) -> Workload:
    """Return the workload for one file format.

    `write_file(path)` writes `rows_per_file` rows, `build_source(paths)` returns the Headrace source, and
    `read_table(path)` reads a file with pyarrow. `builder` and `settings` are passed to `datasets.load_dataset`.
    `speedup` is the target, relative to the fastest peer. Without it, the bare read caps the targets.
    """
    targets = [_make_target("datasets"), _make_target(DATASETS_ARROW)]
    if speedup:
        targets = [expect_speedup(speedup)]

    def list_paths(sample_count: int) -> list[str]:
        return [
            os.path.abspath(f"{index}.{builder}") for index in range(max(sample_count // rows_per_file, 1))
        ]

    def prepare_inputs() -> None:
        first_path, *other_paths = list_paths(FILE_COUNT * rows_per_file)
        write_file(first_path)
        for path in other_paths:
            os.link(first_path, path)

    workload = Workload(
        f"{description} {FILE_COUNT} hard links to one file total 1 GB, in batches of {BATCH_SIZE:,}. "
        "The other contenders read fewer files.",
        sample_count=FILE_COUNT * rows_per_file,
        checks=[Check("the same batches", sample_count=rows_per_file, arguments={"check_output": True})],
        targets=targets,
        prepare_inputs=prepare_inputs,
    )

    @workload.register_contender("Headrace, async for", "ours")
    def build_headrace(sample_count: int, check_output: bool = False) -> EpochFn:
        import stages as st
        from pipeline import Loader

        pipeline = build_source(list_paths(sample_count)) | st.batch(BATCH_SIZE)
        if builder == "text":
            pipeline |= st.map(lambda text: (text,))
        return Loader(pipeline).__aiter__

    def load_streaming_dataset(sample_count: int) -> Any:
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": os.path.abspath("home")}
        import datasets

        return datasets.load_dataset(
            builder, data_files=list_paths(sample_count), split="train", streaming=True, **settings
        )

    @workload.register_contender(
        "datasets", candidates=[{"format": None}, {"format": "numpy"}], sample_count=4 * rows_per_file
    )
    def build_datasets(sample_count: int, format: str | None, check_output: bool = False) -> EpochFn:
        stream = load_streaming_dataset(sample_count).with_format(format)
        return lambda: stream.iter(BATCH_SIZE)

    @workload.register_contender(DATASETS_ARROW, sample_count=4 * rows_per_file)
    def build_datasets_arrow(sample_count: int, check_output: bool = False) -> EpochFn:
        stream = load_streaming_dataset(sample_count).with_format("arrow")
        return lambda: map(_convert_to_batch, stream.iter(BATCH_SIZE))

    @workload.register_contender(PYARROW_READ, "reference", sample_count=4 * rows_per_file)
    def build_pyarrow(sample_count: int, check_output: bool = False) -> EpochFn:
        def iterate_epoch() -> Iterator[object]:
            for table in map(read_table, list_paths(sample_count)):
                if check_output:
                    yield from (
                        _convert_to_batch(table.slice(start, BATCH_SIZE))
                        for start in range(0, len(table), BATCH_SIZE)
                    )
                else:
                    yield np.broadcast_to(0, len(table))

        return iterate_epoch

    return workload
