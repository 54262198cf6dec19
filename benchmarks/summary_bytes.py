"""Measures the traffic between two regions whose sim workers do nothing but prefill.

Each region is a process with a router, agents and engines at the 8b-h100 profile's pace. Every
prompt is new and the caches are full, so each block that is stored evicts another. Prompts go
straight to the engines, so none is forwarded. All that a region's calls carry is counted, in both
directions: summaries, beats, pings and the store's polls, with TLS and TCP/IP's headers.
"""

import asyncio
import logging
import multiprocessing
import random
import socket
import struct
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from threading import Barrier
from time import monotonic
from typing import Any

import aiohttp
import click
import uvloop

from warmroute.benchmarks import MODEL
from warmroute.benchmarks.faults.cable import Cable
from warmroute.benchmarks.local_fleet import WARMROUTE, free_port
from warmroute.router.app import Router, RouterSettings
from warmroute.router.prompt import Tokenizer
from warmroute.router.regions import RegionsSettings
from warmroute.workers.agent import run_agents
from warmroute.workers.engine.profile import DEFAULT_PROFILE, PROFILES
from warmroute.workers.engine.server import BuiltinSettings, run_builtin

_PROFILE = PROFILES[DEFAULT_PROFILE]
_PROMPT_TOKENS = 4096
_CLIENTS_PER_WORKER = 4
# IPv4, and TCP with timestamps.
_HEADER_BYTES = 52
# Linux's `tcp_info`: bytes acknowledged and received, and segments out and in.
_TCP_INFO = struct.Struct("120x QQII")


class _Meter(Cable):
    """A proxy in front of the other region."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self._sockets: list[socket.socket] = []

    async def _dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await super()._dial()
        # A copy can still be asked after the connection has closed.
        self._sockets.append(writer.get_extra_info("socket").dup())
        return reader, writer

    def wire_bytes(self) -> int:
        total = 0
        for each in self._sockets:
            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            sent, received, *segments = _TCP_INFO.unpack(info)
            total += sent + received + _HEADER_BYTES * sum(segments)
        return total


async def _region(
    name: str, ports: dict[str, int], folder: Path, workers: int, seconds: float, barrier: Barrier
) -> tuple[float, float, float]:
    """Each second's prefilled tokens, and its bytes of the other's summaries and on the wire."""
    (other,) = ports.keys() - {name}
    meter, prefilled_tokens = _Meter(ports[other]), 0

    async def keep_busy(session: aiohttp.ClientSession, url: str) -> None:
        nonlocal prefilled_tokens
        while True:
            prompt = [*random.choices(range(100, 40_000), k=16), *range(16, _PROMPT_TOKENS)]
            body = {"model": MODEL, "prompt": prompt, "max_tokens": 1}
            async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True):
                prefilled_tokens += _PROMPT_TOKENS

    async with AsyncExitStack() as stack:
        stack.callback((await meter.listen()).close)
        files = [(folder / f).read_bytes() for f in ("authority.pem", f"{name}.pem", f"{name}.key")]
        settings = RegionsSettings(f"127.0.0.1:{ports[name]}", {other: [meter.address]}, *files)
        tokenizer, urls, agents = Tokenizer.load(MODEL, None), [], []
        for number in range(workers):
            engine = run_builtin(BuiltinSettings("sim", MODEL, profile=_PROFILE), tokenizer)
            urls.append(await stack.enter_async_context(engine))
            agents += await stack.enter_async_context(run_agents(f"w{number}", urls[-1]))
        router = Router(RouterSettings(region=name, regions=settings))
        await router.start()
        stack.push_async_callback(router.close)
        router.set_agents([agent.address for agent in agents])
        session = await stack.enter_async_context(aiohttp.ClientSession())
        for url in urls * _CLIENTS_PER_WORKER:
            stack.callback(asyncio.create_task(keep_busy(session, url)).cancel)
        async with asyncio.timeout(300):
            while prefilled_tokens < 1.05 * workers * _PROFILE.cache_tokens:
                await asyncio.sleep(0.1)

        async def read() -> tuple[float, ...]:
            await asyncio.to_thread(barrier.wait, 300)
            assert router.gateway.regions
            summary_bytes = router.gateway.regions.peers[other].counts["summary_bytes"]
            return monotonic(), prefilled_tokens, summary_bytes, meter.wire_bytes()

        before = await read()
        await asyncio.sleep(seconds)
        took_s, tokens, summaries, wire = (b - a for a, b in zip(before, await read(), strict=True))
        await asyncio.to_thread(barrier.wait, 300)
        return tokens / took_s, summaries / took_s, wire / took_s


def _run(*arguments: Any) -> tuple[float, float, float]:
    logging.disable(logging.WARNING)
    return uvloop.run(_region(*arguments))


@click.command(help=__doc__)
@click.option("--workers", type=click.IntRange(1), default=8, show_default=True, help="In each.")
@click.option("--seconds", type=click.IntRange(1), default=20, show_default=True)
def main(workers: int, seconds: int) -> None:
    ports = {"east": free_port(), "west": free_port()}
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(2, context) as processes,
    ):
        subprocess.check_output([*WARMROUTE, "regions", "certify", *ports, "--folder", folder])
        arguments = ports, Path(folder), workers, seconds, manager.Barrier(2)
        results = [processes.submit(_run, name, *arguments) for name in ports]
        tokens, summaries, wire = map(sum, zip(*(each.result() for each in results), strict=True))
    full_rate = _PROFILE.batch_tokens / (
        _PROFILE.step_s
        + _PROFILE.batch_tokens / _PROMPT_TOKENS * _PROFILE.chunk_s(0, _PROMPT_TOKENS)
    )
    share = tokens / (2 * workers * full_rate)
    click.echo(f"prefill: {tokens:,.0f} tokens/s in the two, {share:.0%} of the profile's rate")
    click.echo(f"summaries, both directions together: {summaries / 1000:.1f} KB/s")
    click.echo(f"on the wire, both directions together: {wire / 1000:.1f} KB/s")


if __name__ == "__main__":
    main()
