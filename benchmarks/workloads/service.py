import asyncio
import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from benchmarks.targets import Target, expect_speedup
from benchmarks.workload import Workload

CLIENT_COUNT = 128
BATCH_SIZE = 32
QUEUE_CAPACITY = 1024
MAX_WAIT_SECONDS = 0.002
MODEL_SECONDS = 0.002
FEATURE_COUNT = 16
PHASE_SECONDS = 0.3
MAX_ADDED_MICROSECONDS = 300
LATENCY_HEADING = "One client, µs"
MODEL_LOCK = threading.Lock()
HEADRACE = "Headrace"
HAND_WRITTEN = "hand-written asyncio"


def compute_added_latency(ours, results):
    return ours.get_detail_median(LATENCY_HEADING) - results[HAND_WRITTEN].get_detail_median(LATENCY_HEADING)


workload = Workload(
    f"{CLIENT_COUNT} clients each send a request to a priority queue and await its response, repeatedly. The service "
    f"collates up to {BATCH_SIZE} requests, waiting at most 2 ms, and calls a model that blocks one thread for 2 ms. "
    "The latency is the median for a single client. Every response is checked. With `concurrency=2` and a lock "
    "around the model, the next batch is prepared during a call, so an urgent request waits for one more batch.",
    unit="requests/s",
    targets=[
        expect_speedup(1, HAND_WRITTEN, contender_name=HEADRACE),
        Target(
            f"at most {MAX_ADDED_MICROSECONDS} µs more latency for one client",
            compute_added_latency,
            "{:,.0f} µs",
            max_value=MAX_ADDED_MICROSECONDS,
            contender_name=HEADRACE,
        ),
    ],
)


def run_model(features):
    time.sleep(MODEL_SECONDS)
    return features.sum(axis=1)


def run_model_with_lock(features):
    with MODEL_LOCK:
        return run_model(features)


class Service:
    """Matches responses to requests. A subclass has `put_request`, `serve_requests` and `close`."""

    def __init__(self):
        self.request_ids = itertools.count()
        self.pending_futures = {}

    async def submit_request(self, features):
        request_id = next(self.request_ids)
        future = asyncio.get_running_loop().create_future()
        self.pending_futures[request_id] = future
        await self.put_request(request_id, features)
        return await future

    def send_responses(self, request_ids, outputs):
        for request_id, output in zip(request_ids, outputs.tolist(), strict=True):
            self.pending_futures.pop(request_id).set_result(output)


class HandWrittenService(Service):
    def __init__(self):
        super().__init__()
        self.queue = asyncio.PriorityQueue(QUEUE_CAPACITY)
        self.close = self.queue.shutdown

    def put_request(self, request_id, features):
        return self.queue.put((1, request_id, features))

    async def read_batch(self):
        entries = [await self.queue.get()]
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                while len(entries) < BATCH_SIZE:
                    entries.append(await self.queue.get())
        return entries

    async def serve_requests(self):
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as pool, suppress(asyncio.QueueShutDown):
            while True:
                _, request_ids, rows = zip(*await self.read_batch(), strict=True)
                self.send_responses(request_ids, await loop.run_in_executor(pool, run_model, np.array(rows)))


class HeadraceService(Service):
    def __init__(self, model=run_model, **map_options):
        from pipeline import PriorityQueue

        super().__init__()
        self.model = model
        self.map_options = map_options
        self.queue = PriorityQueue(QUEUE_CAPACITY)
        self.close = self.queue.close

    def put_request(self, request_id, features):
        return self.queue.put(1, {"id": request_id, "value": features})

    def build_pipeline(self):
        import stages as st

        batches = st.source(self.queue) | st.batch(BATCH_SIZE, max_wait=MAX_WAIT_SECONDS)
        return batches | st.map(self.model, field="value", **self.map_options)

    async def serve_requests(self):
        from pipeline import Loader

        async with Loader(self.build_pipeline()) as loader:
            async for batch in loader:
                self.send_responses(batch["id"].tolist(), batch["value"])


async def run_clients(service, client_count, seconds):
    """Return the latency of each request, in seconds."""
    latencies = []
    end_time = time.perf_counter() + seconds

    async def run_client(client_index):
        features = np.full(FEATURE_COUNT, client_index, np.float32)
        while (start_time := time.perf_counter()) < end_time:
            response = await service.submit_request(features)
            latencies.append(time.perf_counter() - start_time)
            if response != FEATURE_COUNT * client_index:
                raise ValueError(f"client {client_index} received another client's response, {response}")

    await asyncio.gather(*map(run_client, range(client_count)))
    return latencies


async def measure_service(make_service):
    service = make_service()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(service.serve_requests())
        await run_clients(service, CLIENT_COUNT, PHASE_SECONDS / 4)  # warm-up
        start_time = time.perf_counter()
        request_count = len(await run_clients(service, CLIENT_COUNT, PHASE_SECONDS))
        rate = request_count / (time.perf_counter() - start_time)
        latencies = await run_clients(service, 1, PHASE_SECONDS)
        service.close()
    return {workload.unit: rate, LATENCY_HEADING: 1e6 * statistics.median(latencies)}


def run_round(make_service):
    return asyncio.run(measure_service(make_service))


workload.register_contender(HEADRACE, "ours")(lambda: partial(run_round, HeadraceService))
workload.register_contender(HAND_WRITTEN)(lambda: partial(run_round, HandWrittenService))


@workload.register_contender("Headrace, concurrency=2", "reference")
def build_concurrent_service():
    return partial(run_round, partial(HeadraceService, run_model_with_lock, executor="thread", concurrency=2))
