"""How long a stream is held up while the router takes in long prompts that it has not seen."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPResponse
from multiprocessing import get_context
from urllib.request import ProxyHandler, Request, build_opener

# Long enough for the heartbeats that a prompt causes, which are part of the stall.
_WINDOW_S = 0.15
# The stream has a chunk each millisecond or so, and must outlast the prompts.
CHUNKS_PER_PROMPT = 250
_WRITTEN = re.compile(rb'"written_s":([\d.]+)')
# In the reading process.
_replies: list[HTTPResponse] = []


async def stalls_s(
    url: str, stream_body: bytes, prompts: Sequence[Callable[[], Awaitable[object]]]
) -> list[float]:
    """For each of the `prompts`, the longest that any chunk took from its engine to its client."""
    loop = asyncio.get_running_loop()
    # In a process of its own, since this one is held up by the work of its engines.
    with ProcessPoolExecutor(1, get_context("spawn")) as reader:
        await loop.run_in_executor(reader, _open_stream, url, stream_body)
        reading = loop.run_in_executor(reader, _read_stream)
        await asyncio.sleep(_WINDOW_S)
        windows = []
        for send in prompts:
            sent_s = time.monotonic()
            await asyncio.gather(send(), asyncio.sleep(_WINDOW_S))
            windows.append((sent_s, time.monotonic()))
        chunks = await reading
    within = ([read_s - s for s, read_s in chunks if low <= s < high] for low, high in windows)
    return [max(delays_s) for delays_s in within if delays_s]


def _open_stream(url: str, body: bytes) -> None:
    request = Request(url, body, {"Content-Type": "application/json"})
    _replies.append(build_opener(ProxyHandler({})).open(request, timeout=60))


def _read_stream() -> list[tuple[float, float]]:
    """When each chunk was written, and when it was read."""
    with _replies.pop() as reply:
        found = filter(None, map(_WRITTEN.search, reply))
        return [(float(match[1]), time.monotonic()) for match in found]
