"""All ranks of a partitioned run in one process, with the interface of a loader."""

from contextlib import AsyncExitStack

import anyio

from pipeline import merge_states

PARTITION_COUNT = 4
WORLD_SIZES = (1, 2, 4)


class GlobalBatch(list):
    """One item of each partition."""


class World:
    """Yields a `GlobalBatch` at a time. The partitions must be equally long."""

    def __init__(self, loaders):
        self._loaders = loaders
        self._steps_per_batch = PARTITION_COUNT // len(loaders)
        self._exit_stack = AsyncExitStack()
        self._iterators = []

    @property
    def epoch(self):
        return self._loaders[0].epoch

    @property
    def position(self):
        return self._loaders[0].position // self._steps_per_batch

    def state_dict(self):
        return merge_states([loader.state_dict() for loader in self._loaders])

    def load_state_dict(self, state):
        for loader in self._loaders:
            loader.load_state_dict(state)

    async def __aenter__(self):
        for loader in self._loaders:
            await self._exit_stack.enter_async_context(loader)
        return self

    async def __aexit__(self, *exception_info):
        await self._exit_stack.aclose()

    def __aiter__(self):
        self._iterators = list(map(aiter, self._loaders))
        return self

    async def __anext__(self):
        await anyio.lowlevel.checkpoint()
        # The ranks' states can be merged only at the same step.
        with anyio.CancelScope(shield=True):
            items = [await anext(iterator, None) for iterator in self._iterators * self._steps_per_batch]
        if all(item is None for item in items):
            raise StopAsyncIteration
        return GlobalBatch(items)
