from dataclasses import replace
from itertools import batched

import numpy as np

from benchmarks.outputs import SAME_BATCHES
from benchmarks.peers import make_grain_iterable, make_spdl_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

workload = Workload(
    "Integers through map, filter and map, in batches of 64. The rate counts the two thirds that pass.",
    sample_count=1_000_000,
    checks=[replace(SAME_BATCHES, sample_count=5_000)],
    targets=[expect_speedup(10)],
)


def add_one(number):
    return number + 1


def is_not_multiple_of_three(number):
    return number % 3 != 0


def double_number(number):
    return number * 2


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return (
        st.source(range(sample_count))
        | st.map(add_one)
        | st.filter(is_not_multiple_of_three)
        | st.map(double_number)
        | st.batch(64)
    )


@workload.register_contender("aiostream", sample_count=50_000)
def build_aiostream(sample_count):
    from aiostream import pipe, stream

    async def generate_numbers():
        # aiostream's sources for sync iterables yield to the event loop at every item.
        for number in range(sample_count):
            yield number

    async def iterate_epoch():
        doubled = (
            stream.iterate(generate_numbers())
            | pipe.map(add_one)
            | pipe.filter(is_not_multiple_of_three)
            | pipe.map(double_number)
        )
        async with (doubled | pipe.chunks(64) | pipe.map(np.array)).stream() as batches:
            async for batch in batches:
                yield batch

    return iterate_epoch


@workload.register_contender("Grain", sample_count=50_000, candidates=[{"threads": 0}, {"threads": 1}])
def build_grain(sample_count, threads):
    import grain

    doubled = (
        grain.MapDataset.range(sample_count).map(add_one).filter(is_not_multiple_of_three).map(double_number)
    )
    return make_grain_iterable(doubled, threads, prefetch_count=256).batch(64, batch_fn=np.array).__iter__


@workload.register_contender("SPDL", sample_count=2_000)
def build_spdl(sample_count):
    from spdl.pipeline import PipelineBuilder

    def make_async(function):
        # SPDL sends each call of a sync function to a thread, which is slower.
        async def call_function(item):
            return function(item)

        return call_function

    async def generate_numbers():
        for number in range(sample_count):
            yield number

    def iterate_epoch():
        builder = PipelineBuilder().add_source(generate_numbers())
        for function in (
            add_one,
            lambda number: number if is_not_multiple_of_three(number) else None,
            double_number,
        ):
            builder = builder.pipe(make_async(function))
        return make_spdl_epoch(builder.aggregate(64).pipe(make_async(np.array)).add_sink(), threads=1)()

    return iterate_epoch


@workload.register_contender("plain Python", "reference")
def build_python(sample_count):
    def iterate_epoch():
        doubled = map(double_number, filter(is_not_multiple_of_three, map(add_one, range(sample_count))))
        yield from map(np.array, batched(doubled, 64, strict=False))

    return iterate_epoch
