"""Invalid arguments raise when the pipeline is built, with a message that names the cause."""

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PriorityQueue, stage

RANGE_SOURCE = st.source(range(10))
STREAM = RANGE_SOURCE | st.filter(bool)
MAP_ABS = st.map(abs)


class FakeDataFrame:
    """The interface of a pandas or polars data frame."""

    columns = ("a",)
    shape = (1, 1)

    def __len__(self):
        return 1

    def __getitem__(self, column):
        raise KeyError(column)


@stage
async def scale_samples(samples, *, by):
    async for sample in samples:
        yield sample * by


TYPE_ERROR_CASES = [
    (lambda: st.source("photos/*.jpg"), "files"),
    (lambda: st.source({"x": [1]}), "arrays"),
    (lambda: st.source(FakeDataFrame()), r"table\(data\)"),
    (lambda: st.source(5), "int"),
    (lambda: st.source(lambda path: []), "argument"),
    (lambda: st.interleave(RANGE_SOURCE, [1, 2]), "list"),
    (lambda: st.files(5), "path"),
    (lambda: st.map("abs"), "str"),
    (lambda: st.filter(None), "None"),
    (lambda: st.random_map(3), "int|3"),
    (lambda: st.reorder(3, 3), "callable"),
    (lambda: st.per_worker(3), "factory"),
    (lambda: st.batch(2.5), "size"),
    (lambda: st.batch(True), "size"),
    (lambda: st.batch(2, collate=3), "collate"),
    (lambda: st.shuffle(True), "buffer"),
    (lambda: st.take("3"), "3"),
    (lambda: st.schema(["x"]), "dict"),
    (lambda: st.decode_image(size="224"), "size"),
    (lambda: st.encode_image(quality=0.9), "quality"),
    (lambda: st.map(abs, executor=4), "executor"),
    (lambda: st.map(abs, workers=4), "workers"),
    (lambda: st.map(abs, timeout="1"), "timeout"),
    (lambda: RANGE_SOURCE | abs, "map"),
    (lambda: RANGE_SOURCE | RANGE_SOURCE, "[Pp]ipeline"),
    (lambda: RANGE_SOURCE | st.shuffle, "shuffle"),
    (lambda: st.batch(2) | RANGE_SOURCE, "[Pp]ipeline"),
    (lambda: stage(abs), "async"),
    (lambda: scale_samples(), "by"),
    (lambda: scale_samples(by=1, to=2), "to"),
    (lambda: Loader([1, 2]), "source"),
    (lambda: Loader(st.batch(2)), "source"),
    (lambda: Loader(RANGE_SOURCE, seed=0.5), "seed"),
    (lambda: Loader(RANGE_SOURCE, memory="1GB"), "memory"),
    (lambda: PriorityQueue(2.5), "capacity"),
    (lambda: PriorityQueue(2, schema=["x"]), "dict"),
    (lambda: st.flat_map(3), "int|3"),
    (lambda: st.map_batches(3), "int|3"),
    (lambda: st.map_batches(list, size=2.5), "size"),
    (lambda: st.repeat(1.5), "times"),
    (lambda: st.select([0.5]), "ind"),
    (lambda: st.select([True, False]), "ind"),
    (lambda: st.sample([1], n=1.5), "1.5"),
    (lambda: st.sample([1], replace="no"), "replace"),
    (lambda: st.chain(RANGE_SOURCE, [1]), "list"),
    (lambda: st.zip(RANGE_SOURCE, MAP_ABS), "[Pp]ipeline"),
    (lambda: st.mix([RANGE_SOURCE, [1]], [1, 1]), "list"),
    (lambda: st.mix([RANGE_SOURCE], [1], size=3), "mix.*callable"),
    (lambda: st.split([1, 2], [0.5, 0.5]), "list"),
    (lambda: st.split(RANGE_SOURCE, [0.5, 0.5], seed=0.5), "seed"),
    (lambda: st.branch(3, MAP_ABS, MAP_ABS), "predicate|callable"),
    (lambda: st.branch(bool, 3, MAP_ABS), "if_true"),
    (lambda: st.branch(bool, MAP_ABS, abs), "if_false"),
    (lambda: st.branch_rows(3, abs, abs), "mask"),
    (lambda: st.branch_rows(bool, 3, abs), "if_true"),
    (lambda: st.branch_rows(bool, abs, None), "if_false"),
    (lambda: st.bucket(3, [1], size=2), "bucket.*callable"),
    (lambda: st.pack(2.5), "length"),
    (lambda: st.pack(4, split="no"), "split"),
    (lambda: st.batch(2, max_wait="1"), "max_wait"),
    (lambda: st.batch(2, pad=0, lengths="yes"), "lengths"),
    (lambda: st.idx(3, 4), "[Pp]ath"),
]

INVALID_WEIGHTS = [[1, -1], [0, 0], [1, np.nan], [1, np.inf], [[1, 1], [1, 1]]]

VALUE_ERROR_CASES = [
    (lambda: st.arrays(np.zeros(3), np.zeros(4)), "3.*4"),
    (lambda: st.batch(0), "size"),
    (lambda: st.shuffle(0), "buffer"),
    (lambda: st.take(-1), "-1"),
    (lambda: st.skip(-1), "-1"),
    (lambda: st.prefetch(-1), "-1"),
    (lambda: st.reorder(abs, 0), "window"),
    (lambda: st.schema({"x": ("float32", (-1,))}), "-1"),
    (lambda: st.decode_image(crop="random"), "size"),
    (lambda: st.encode_image("gif"), "format"),
    (lambda: st.encode_image(quality=0), "quality"),
    (lambda: st.encode_image(quality=101), "quality"),
    (lambda: st.normalize(0.5, 0), "std"),
    (lambda: st.normalize((0, 0, 0), (1, 1)), "std"),
    (lambda: st.normalize(0, 1, layout="WHC"), "layout"),
    (lambda: st.normalize(0, 1, dtype="uint8"), "dtype"),
    (lambda: st.map(abs, executor="processes"), "executor"),
    (lambda: st.map(abs, concurrency=0), "concurrency"),
    (lambda: st.map(abs, timeout=0), "timeout"),
    (lambda: st.map(abs, timeout=float("nan")), "timeout"),
    (lambda: st.map(abs, retries=-1), "retries"),
    (lambda: st.map(abs, rate=0), "rate"),
    (lambda: st.map(abs, on_error="ignore"), "on_error"),
    (lambda: st.map(abs, on_error="skip"), "max_failures"),
    (lambda: st.source(lambda: [1]) | st.shuffle(), "buffer"),
    (lambda: RANGE_SOURCE | st.filter(bool) | st.shuffle(), "buffer"),
    (lambda: RANGE_SOURCE | (st.batch(2) | st.shuffle()), "buffer"),
    (lambda: RANGE_SOURCE | st.map(abs, on_error="skip", max_failures=1) | st.shuffle(), "buffer"),
    (lambda: RANGE_SOURCE | scale_samples(by=2) | st.shuffle(), "buffer"),
    (lambda: Loader(RANGE_SOURCE, workers=-1), "workers"),
    (lambda: Loader(RANGE_SOURCE, memory=-1), "memory"),
    (lambda: Loader(RANGE_SOURCE).set_epoch(-1), "epoch"),
    (lambda: PriorityQueue(0), "capacity"),
    (lambda: st.map_batches(list, size=0), "size"),
    (lambda: st.repeat(-1), "-1"),
    *((lambda weights=weights: st.sample(weights), "weight") for weights in INVALID_WEIGHTS),
    *(
        (lambda weights=weights: st.mix([RANGE_SOURCE, RANGE_SOURCE], weights), "weight")
        for weights in [*INVALID_WEIGHTS, [1], [1, 1, 1]]
    ),
    (lambda: st.sample([1, 0, 1], n=3, replace=False), "replace"),
    (lambda: st.mix([RANGE_SOURCE], [1], stop="last"), "stop"),
    *(
        (lambda fractions=fractions: st.split(RANGE_SOURCE, fractions), "fraction")
        for fractions in ([], [0.8, 0.8], [1.5, -0.5], [np.nan, 0.5])
    ),
    (lambda: st.split(RANGE_SOURCE | st.shuffle(), [0.5, 0.5]), "shuffle|order"),
    (lambda: st.split(STREAM, [0.5, 0.5]), "filter"),
    (lambda: STREAM | st.sample([1] * 10), "filter"),
    (lambda: STREAM | st.select([1]), "filter"),
    (lambda: RANGE_SOURCE | st.flat_map(range) | st.shuffle(), "buffer"),
    (lambda: RANGE_SOURCE | st.repeat() | st.shuffle(), "buffer"),
    (lambda: st.chain(RANGE_SOURCE, STREAM) | st.shuffle(), "buffer"),
    (lambda: st.zip(RANGE_SOURCE, STREAM) | st.shuffle(), "buffer"),
    (lambda: st.mix([RANGE_SOURCE, RANGE_SOURCE], [1, 1]) | st.shuffle(), "buffer"),
    (lambda: st.source(PriorityQueue(1)) | st.shuffle(), "buffer"),
    (lambda: st.bucket(len, [4, 2], size=2), "boundaries"),
    (lambda: st.bucket(len, [2], size=0), "size"),
    (lambda: st.bucket(len, [2], max_tokens=0), "max_tokens"),
    (lambda: st.pack(0), "length"),
    (lambda: st.batch(2, max_wait=-1), "max_wait"),
    (lambda: st.batch(2, lengths=True), "pad"),
    (lambda: st.batch(2, pad=0, collate=list), "collate"),
]

TYPE_OR_VALUE_ERROR_CASES = [
    (lambda: st.arrays(), "array"),
    (lambda: st.arrays(np.zeros(3), y=np.zeros(3)), "array"),
    (lambda: st.arrays(np.array(3)), "array"),
    (lambda: st.interleave(), "pipeline"),
    (lambda: st.schema({"x": ("float33", (1,))}), "float33"),
    (lambda: st.chain(), "pipeline"),
    (lambda: st.zip(), "pipeline"),
    (lambda: st.mix([], []), "pipeline"),
    (lambda: st.select([[0, 1]]), "ind"),
    (lambda: st.bucket(len, [2]), "size.*max_tokens"),
    *(
        (lambda arm=arm: st.branch(bool, MAP_ABS, arm), "one")
        for arm in (st.filter(bool), st.flat_map(range), MAP_ABS | st.batch(2), st.shuffle(2), st.take(1))
    ),
]


@pytest.mark.parametrize(
    ("error_type", "build", "message_pattern"),
    [
        *((TypeError, *case) for case in TYPE_ERROR_CASES),
        *((ValueError, *case) for case in VALUE_ERROR_CASES),
        *(((TypeError, ValueError), *case) for case in TYPE_OR_VALUE_ERROR_CASES),
    ],
)
def test_public_api_invalid_argument_raises_with_cause(error_type, build, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        build()


def test_integer_arguments_as_numpy_integers_are_accepted():
    two = np.int64(2)
    with Loader(
        RANGE_SOURCE | st.skip(two) | st.shuffle(two) | st.batch(two) | st.take(two), seed=two
    ) as loader:
        assert [len(batch) for batch in loader] == [2, 2]
        assert "int64" not in repr(loader.state_dict())
