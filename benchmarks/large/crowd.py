"""Thousands of open streams, then thousands of queued requests, against a tenth as many.

All of a wave's clients connect at once to a real `warmroute up`, started with the usual limit of
1,024 open files. Its two engines hold every reply open until the whole wave has arrived. With a
vast cache that makes open streams, and with a tiny one a queue. Linux only.
"""

import asyncio
import resource
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field

import aiohttp
import click
import psutil
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from warmroute.benchmarks import MODEL
from warmroute.benchmarks.large.gate import OUTPUT_TOKENS, run_gated
from warmroute.benchmarks.local_fleet import local_fleet

# By the name that the engines are served under.
_CACHE_TOKENS = {"streams": 1 << 25, "queue": 4096}
_USUAL_OPEN_FILES = 1024
_PATIENCE_S = 240


@dataclass
class Wave:
    # By what the client saw.
    outcomes: Counter[str] = field(default_factory=Counter)
    open_streams: int = 0
    queued: int = 0
    cpu_s: float = 0.0
    memory_bytes: int = 0

    @property
    def errors(self) -> int:
        return self.outcomes.total() - self.outcomes["whole"]


@contextmanager
def _open_files(most: int) -> Iterator[None]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))


async def _ask(session: aiohttp.ClientSession, model: str, wave: Wave) -> None:
    prompt = secrets.token_hex(8) + " word" * 235
    body = {"model": model, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": True}
    try:
        async with session.post("/v1/completions", json=body) as reply:
            text = await reply.read()
        is_whole = text.count(b" word") == OUTPUT_TOKENS and text.endswith(b"[DONE]\n\n")
        wave.outcomes["whole" if is_whole else f"{reply.status} {text[-200:]!r}"] += 1
    except (aiohttp.ClientError, TimeoutError) as error:
        wave.outcomes[type(error).__name__] += 1


async def _wave(
    url: str, router: psutil.Process, gate: asyncio.Event, model: str, clients: int
) -> Wave:
    wave, cpu_clock = Wave(), ~router.pid << 3 | 2
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=_PATIENCE_S)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        gate.clear()
        before_s = time.clock_gettime(cpu_clock)
        asks = asyncio.gather(*(_ask(session, model, wave) for _ in range(clients)))
        # Until each client is counted, and those that can be placed have been.
        while wave.open_streams + wave.queued + wave.errors < clients or (
            model == "streams" and wave.queued
        ):
            await asyncio.sleep(0.2)
            async with session.get("/status") as reply:
                (pool,) = (m for m in (await reply.json())["models"] if m["name"] == model)
            wave.queued = pool["queued"]
            wave.open_streams = sum(worker["in_flight"] for worker in pool["workers"])
        wave.memory_bytes = router.memory_info().rss
        gate.set()
        await asks
        wave.cpu_s = (time.clock_gettime(cpu_clock) - before_s) / clients
    return wave


async def measure(sizes: dict[str, int]) -> list[Wave]:
    async with AsyncExitStack() as stack:
        gate = asyncio.Event()
        attach = [
            f"--attach={await stack.enter_async_context(run_gated(name, MODEL, tokens, gate))}"
            for name, tokens in [*_CACHE_TOKENS.items()] * 2
        ]
        with _open_files(_USUAL_OPEN_FILES):
            fleet = stack.enter_context(local_fleet(*attach, wait=False))
        await asyncio.to_thread(fleet.wait_for_output, "Ready at")
        router, waves = fleet.router_process(), []
        for model, clients in sizes.items():
            await _wave(fleet.url, router, gate, model, 100)  # To warm it up.
            for size in (clients // 10, clients, clients // 10):
                waves.append(await _wave(fleet.url, router, gate, model, size))
        return waves


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--streams", type=click.IntRange(10), default=5000)
@click.option("--queued", type=click.IntRange(10), default=10_000)
def main(streams: int, queued: int) -> None:
    waves = uvloop.run(measure({"streams": streams, "queue": queued}))
    headings = ("Clients", "Open streams", "Queued", "Errors", "CPU µs a request", "Memory, MB")
    table = Table(*headings, title="The router's process", box=box.SIMPLE_HEAD)
    failures: Counter[str] = Counter()
    for wave in waves:
        counts = wave.outcomes.total(), wave.open_streams, wave.queued, wave.errors
        figures = *counts, wave.cpu_s * 1e6, wave.memory_bytes / 1e6
        table.add_row(*(f"{each:,.0f}" for each in figures))
        failures += wave.outcomes
    Console().print(table)
    del failures["whole"]
    if failures:
        raise click.ClickException(f"Requests failed: {failures.most_common(5)}")


if __name__ == "__main__":
    main()
