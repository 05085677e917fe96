import asyncio
from dataclasses import replace

import numpy as np

from benchmarks.outputs import SAME_BATCHES
from benchmarks.peers import make_spdl_epoch
from benchmarks.targets import expect_fraction_of_limit
from benchmarks.workload import Workload

LATENCY_SECONDS = 0.02
CONCURRENCY = 256

workload = Workload(
    "An `async def` that waits 20 ms, 256 concurrent calls, in order, in batches of 64.",
    sample_count=50 * CONCURRENCY,
    checks=[replace(SAME_BATCHES, sample_count=1_000)],
    targets=[expect_fraction_of_limit(CONCURRENCY / LATENCY_SECONDS, 0.9)],
)


async def fetch_number(number):
    await asyncio.sleep(LATENCY_SECONDS)
    return number


async def generate_numbers(count):
    for number in range(count):
        yield number


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return st.source(range(sample_count)) | st.map(fetch_number, concurrency=CONCURRENCY) | st.batch(64)


@workload.register_contender("aiostream")
def build_aiostream(sample_count):
    from aiostream import pipe, stream

    async def iterate_epoch():
        fetched = stream.iterate(generate_numbers(sample_count)) | pipe.map(
            fetch_number, ordered=True, task_limit=CONCURRENCY
        )
        async with (fetched | pipe.chunks(64) | pipe.map(np.array)).stream() as batches:
            async for batch in batches:
                yield batch

    return iterate_epoch


@workload.register_contender("SPDL", sample_count=20 * CONCURRENCY)
def build_spdl(sample_count):
    from spdl.pipeline import PipelineBuilder

    async def collate_rows(rows):
        return np.array(rows)

    def iterate_epoch():
        builder = PipelineBuilder().add_source(generate_numbers(sample_count))
        builder = builder.pipe(fetch_number, concurrency=CONCURRENCY, output_order="input")
        return make_spdl_epoch(builder.aggregate(64).pipe(collate_rows).add_sink(), threads=1)()

    return iterate_epoch
