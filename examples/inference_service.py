"""A service that batches requests, in priority order: python examples/inference_service.py

Each caller of `Service.submit_request`, such as a web handler, gets its own result or its own error.
"""

import asyncio
import itertools
import time
from collections.abc import Callable

import numpy as np

import stages as st
from pipeline import Loader, PriorityQueue, StageError


class Service:
    def __init__(self, model: Callable[[np.ndarray], np.ndarray]) -> None:
        self.model = model
        self.queue = PriorityQueue(capacity=1024)  # when it is full, callers wait
        self.request_ids = itertools.count()
        self.pending_futures: dict[int, asyncio.Future[float]] = {}

    async def submit_request(self, features: list[float], priority: int = 1) -> float:
        """Return the model's output for `features`. Requests with a lower `priority` value run first."""
        request_id = next(self.request_ids)
        future = asyncio.get_running_loop().create_future()
        self.pending_futures[request_id] = future
        try:
            await self.queue.put(priority, {"id": request_id, "value": features})
            return await future
        finally:
            self.pending_futures.pop(request_id, None)

    async def serve_requests(self) -> None:
        """Process requests until the queue is closed and empty."""
        predictions = (
            st.source(self.queue)
            | st.schema({"id": ("int64", ()), "value": ("float32", (4,))}, on_error=self.fail_requests)
            | st.batch(16, max_wait=0.005)  # emit a partial batch after 5 ms
            | st.map(self.model, field="value", on_error=self.fail_requests)  # off the event loop
        )
        async with Loader(predictions) as loader:
            async for batch in loader:
                for request_id, value in zip(batch["id"].tolist(), batch["value"].tolist(), strict=True):
                    future = self.pop_future(request_id)
                    if future is not None:
                        future.set_result(value)

    def fail_requests(self, error: StageError) -> None:
        """Fail the requests in `error.sample`: one request for the schema stage, or a batch for the model."""
        for request_id in np.ravel(error.sample["id"]).tolist():
            future = self.pop_future(request_id)
            if future is not None:
                future.set_exception(error)

    def pop_future(self, request_id: int) -> asyncio.Future[float] | None:
        """Remove and return the future of `request_id`, or return None if its caller was cancelled."""
        future = self.pending_futures.pop(request_id, None)
        if future is None or future.cancelled():
            return None
        return future


def run_model(features: np.ndarray) -> np.ndarray:
    time.sleep(0.01)  # as on an accelerator, a full batch takes no longer than one row
    return features.sum(axis=1)


async def main() -> None:
    service = Service(run_model)

    async def run_client(name: str, features: list[float], priority: int = 1) -> None:
        try:
            print(f"{name}: {await service.submit_request(features, priority):g}")
        except StageError as error:
            print(f"{name}: rejected: {error.__cause__}")

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(service.serve_requests())
        await run_client("single", [1, 2, 3, 4])
        backlog = [run_client(f"routine {index}", [index, 1, 1, 1]) for index in range(500)]
        await asyncio.gather(
            *backlog, run_client("malformed", [1, 2]), run_client("urgent", [5] * 4, priority=0)
        )
        service.queue.close()


if __name__ == "__main__":
    asyncio.run(main())
