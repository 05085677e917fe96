"""Pipelines and stages as immutable descriptions: composition, `peek`, `len` and static types."""

import threading

import numpy as np
import pytest

import stages as st
from pipeline import Loader, Pipeline, Stage, StageError, stage
from tests.support.execution import run_epoch, to_builtin
from tests.support.resources import list_open_resources
from tests.support.samples import CallRecorder, Dataset, get_pid_and_thread_id
from tests.support.scripts import REPOSITORY_ROOT, run_python

TEN_NUMBERS = st.source(range(10))


def test_stages_when_composed_are_reusable():
    skip_and_batch = st.skip(1) | st.batch(2)
    source = st.source(range(5))
    assert isinstance(skip_and_batch, Stage)
    assert isinstance(source | skip_and_batch, Pipeline)
    assert to_builtin(run_epoch(source | (skip_and_batch | st.unbatch() | skip_and_batch))) == [[2, 3], [4]]
    assert to_builtin(run_epoch(source | skip_and_batch)) == [[1, 2], [3, 4]]
    assert run_epoch(source) == [0, 1, 2, 3, 4]


def test_pipeline_construction_reads_no_sample_and_opens_no_resource():
    recorder = CallRecorder()
    initial_resources = list_open_resources()
    sources = st.interleave(st.source(Dataset(9, recorder)) | st.shuffle(), st.source(lambda: [recorder(0)]))
    sources | st.map(recorder, executor="process") | st.batch(2) | st.prefetch(2)
    assert (recorder.seen, list_open_resources() - initial_resources) == ([], set())


def test_peek_with_any_executor_runs_on_calling_thread():
    for executor in ("inline", "thread", "process"):
        pipeline = TEN_NUMBERS | st.map(get_pid_and_thread_id, executor=executor) | st.prefetch(2)
        assert pipeline.peek(2) == [get_pid_and_thread_id()] * 2


def test_peek_with_prefetch_reads_only_returned_samples():
    recorder = CallRecorder()
    assert (st.source(Dataset(1000, recorder)) | st.prefetch(8)).peek() == recorder.seen == [0]
    assert TEN_NUMBERS.peek(99) == list(range(10))


def test_peek_after_named_stage_returns_its_output():
    pipeline = TEN_NUMBERS | st.map(lambda x: -x, name="negate") | st.map(str) | st.map(lambda _: 1 / 0)
    assert pipeline.peek(2, after="negate") == [0, -1]
    assert pipeline.peek(2, after="map(str)") == ["0", "-1"]
    with pytest.raises(ValueError, match="negate"):
        pipeline.peek(after="nothing")
    with pytest.raises(StageError, match="division"):
        pipeline.peek()


async def test_peek_inside_running_event_loop_succeeds():
    async def get_thread_id(_):
        return threading.get_ident()

    assert (TEN_NUMBERS | st.reorder(lambda x: -x, 4)).peek(2) == [3, 4]
    assert len((TEN_NUMBERS | st.map(get_thread_id)).peek(2)) == 2


@pytest.mark.parametrize(
    ("pipeline", "expected_length"),
    [
        (TEN_NUMBERS | st.shuffle() | st.map(str), 10),
        (st.arrays(np.zeros((10, 2))) | st.batch(4) | st.prefetch(2), 3),
        (TEN_NUMBERS | st.batch(4, drop_last=True), 2),
        (TEN_NUMBERS | st.skip(3) | st.take(99), 7),
        (TEN_NUMBERS | st.skip(99), 0),
        (TEN_NUMBERS | st.shuffle(4) | st.reorder(abs, 2) | st.batch(3) | st.take(2), 2),
        (st.interleave(TEN_NUMBERS, TEN_NUMBERS | st.take(2)), 12),
    ],
)
def test_len_of_sized_pipeline_is_item_count(pipeline, expected_length):
    assert len(Loader(pipeline)) == expected_length


@stage
async def yield_nothing(samples):
    return
    yield


@pytest.mark.parametrize(
    "pipeline",
    [
        st.source(lambda: iter([1])),
        st.source(lambda: iter([1])) | st.take(5),
        TEN_NUMBERS | st.filter(bool),
        TEN_NUMBERS | st.map(abs, on_error="skip", max_failures=1),
        TEN_NUMBERS | yield_nothing(),
        st.source([[1, 2], [3]]) | st.unbatch(),
    ],
)
def test_len_of_unsized_pipeline_raises_type_error(pipeline):
    with pytest.raises(TypeError, match="len"):
        len(Loader(pipeline))


TYPE_CHECK_SCRIPT = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import numpy as np

import stages as st
from pipeline import Loader, Pipeline, Stage, stage

def format_number(number: int) -> str: return str(number)
def encode(text: str) -> bytes: return text.encode()
def add_jitter(number: int, rng: np.random.Generator) -> float: return float(number + rng.random())
def is_odd(number: int) -> bool: return number % 2 == 1
async def fetch(text: str) -> bytes: return text.encode()
def generate_words() -> Iterator[str]: yield "word"

@stage
async def repeat_sample(samples: AsyncIterator[int], *, times: int) -> AsyncIterator[list[int]]:
    async for sample in samples:
        yield [sample] * times

numbers = st.source([1, 2, 3])
assert_type(numbers, Pipeline[int])
assert_type(st.source(generate_words), Pipeline[str])
assert_type(st.files("*.jpg") | st.map(encode), Pipeline[bytes])
assert_type(numbers | st.shuffle() | st.skip(1) | st.take(1) | st.prefetch(2), Pipeline[int])
assert_type(numbers | st.filter(is_odd) | st.map(format_number) | st.shuffle(8), Pipeline[str])
assert_type(numbers | st.map(format_number) | st.map(fetch), Pipeline[bytes])
assert_type(numbers | st.random_map(add_jitter), Pipeline[float])
assert_type(numbers | repeat_sample(times=2), Pipeline[list[int]])
assert_type(st.map(format_number) | st.map(encode), Stage[int, bytes])
assert_type(st.interleave(numbers, numbers), Pipeline[int])
assert_type((numbers | st.map(format_number)).peek(), list[str])

async def main() -> None:
    async with Loader(numbers | st.map(format_number)) as loader:
        async for text in loader:
            assert_type(text, str)
        assert_type(next(iter(loader)), str)

# Strict mypy reports an ignore that isn't needed, so these lines must be type errors.
numbers | st.map(encode)  # type: ignore
st.map(format_number) | st.map(format_number)  # type: ignore
repeat_sample(times="two")  # type: ignore
"""


@pytest.mark.slow
def test_mypy_on_composed_pipeline_infers_sample_type(tmp_path):
    (tmp_path / "typed.py").write_text(TYPE_CHECK_SCRIPT)
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    stdout = run_python(
        "-m", "mypy", *options, f"--cache-dir={tmp_path}", tmp_path / "typed.py", cwd=REPOSITORY_ROOT
    )
    assert stdout.startswith("Success")
