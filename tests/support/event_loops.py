"""The supported event loops. Not in `execution`, which workers import, because trio is slow to import."""

import asyncio

import trio
import uvloop

EVENT_LOOP_RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": trio.run,
}
