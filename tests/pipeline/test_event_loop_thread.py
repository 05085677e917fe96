import anyio
import pytest

import stages as st
from pipeline import Loader


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_engine_started_under_anyio_uses_its_own_backend(backend):
    async def read_epoch():
        async with Loader(st.source(range(3)) | st.map(abs)) as loader:
            return [item async for item in loader]

    assert anyio.run(read_epoch, backend=backend) == [0, 1, 2]
