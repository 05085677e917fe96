"""A batching service under overload, cancellation and shutdown. 100,008 requests run over the three event loops."""

import random
from collections import Counter
from contextlib import suppress

import anyio
import numpy as np

import stages as st
from pipeline import Loader, PriorityQueue, QueueClosed
from tests.support.case_counts import choose_count

SEED_COUNT = choose_count(2, 4)
REQUESTS_PER_SEED = 8334
CLIENT_COUNT = 8
QUEUE_CAPACITY = 512
BATCH_SIZE = 256
MALFORMED_INTERVAL = 211  # in requests
MODEL_FAILURE_INTERVAL = 2999


def run_model(values):
    if np.any(values % MODEL_FAILURE_INTERVAL == 0):
        raise ValueError("the model rejects this batch")
    return 2 * values


def generate_requests(rng):
    """Yield the priority, the item and the `put` timeout of each request."""
    for request_id in range(REQUESTS_PER_SEED):
        value = "malformed" if request_id % MALFORMED_INTERVAL == 0 else request_id
        timeout = rng.choice([0, 0.001]) if rng.random() < 0.03 else None
        yield rng.randrange(3), {"id": request_id, "value": value}, timeout


class ServiceTrial:
    """Records every outcome of every request. The seed fixes the requests, but not the thread interleaving."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.drains_queue = seed % 2 == 0
        self.shutdown_request_id = REQUESTS_PER_SEED - self.rng.randrange(200, 400)
        self.requests = generate_requests(random.Random(seed))
        self.queue = PriorityQueue(QUEUE_CAPACITY)
        self.outcomes = []  # of (request_id, outcome)
        self.cancelled_read_count = 0
        self.loader_count = 0

    async def run_client(self):
        for priority, request, timeout in self.requests:
            if request["id"] == self.shutdown_request_id:
                self.queue.close()
            try:
                if timeout is None:
                    await self.queue.put(priority, request)
                else:
                    with anyio.fail_after(timeout):
                        await self.queue.put(priority, request)
            except (TimeoutError, QueueClosed) as error:
                self.outcomes.append((request["id"], type(error).__name__))

    def record_failure(self, error):
        for request_id in np.ravel(error.sample["id"]).tolist():
            self.outcomes.append((request_id, "StageError"))

    def record_responses(self, batch):
        assert np.array_equal(batch["value"], 2 * batch["id"])
        for request_id in batch["id"].tolist():
            self.outcomes.append((request_id, "response"))

    async def read_batches(self, loader):
        """Read with random timeouts, and return with requests in flight, or at the end of the queue."""
        batches = aiter(loader)
        for _ in range(self.rng.randrange(10, 40)):
            if self.queue.closed and not self.drains_queue:
                return
            with anyio.move_on_after(self.rng.choice([0, 0.001, 10])) as scope:
                self.record_responses(await anext(batches))
            self.cancelled_read_count += scope.cancelled_caught

    async def serve_requests(self):
        responses = (
            st.source(self.queue)
            | st.schema({"id": ("int64", ()), "value": ("int64", ())}, on_error=self.record_failure)
            | st.batch(BATCH_SIZE, max_wait=0.002)
            | st.map(run_model, field="value", on_error=self.record_failure)
        )
        with suppress(StopAsyncIteration):
            while self.drains_queue or not self.queue.closed:
                self.loader_count += 1
                async with Loader(responses) as loader:
                    await self.read_batches(loader)

    async def run_service(self):
        with anyio.fail_after(60):
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(self.serve_requests)
                for _ in range(CLIENT_COUNT):
                    task_group.start_soon(self.run_client)
        while len(self.queue):
            _, request = await self.queue.get()
            self.outcomes.append((request["id"], "unprocessed"))


def test_service_under_overload_cancellation_and_shutdown_gives_each_request_one_outcome(run_async):
    outcome_counts = Counter()
    for seed in range(SEED_COUNT):
        trial = ServiceTrial(seed)
        run_async(trial.run_service)
        request_ids, outcomes = zip(*trial.outcomes, strict=True)
        counts_by_request = np.bincount(request_ids, minlength=REQUESTS_PER_SEED)
        assert np.flatnonzero(counts_by_request != 1).tolist() == [], f"{seed=}"
        assert trial.cancelled_read_count > 0
        assert trial.loader_count > 1
        if trial.drains_queue:
            assert "unprocessed" not in outcomes
        outcome_counts.update(outcomes)
    assert set(outcome_counts) == {"response", "StageError", "TimeoutError", "QueueClosed", "unprocessed"}
    assert outcome_counts["response"] > outcome_counts.total() / 2
