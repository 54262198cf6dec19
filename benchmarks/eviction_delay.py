"""How long an eviction takes to reach the router, in a real fleet over a `sim` engine.

Each time runs from sending the engine a prompt that evicts, behind the router's back, until the
router's /status shows it. So it also counts the engine's own work, and is an upper bound.
"""

import asyncio
import random
import statistics
import tempfile
import time
from typing import Any

import aiohttp
import click

from warmroute.benchmarks.local_fleet import local_fleet

_BLOCK_SIZE = 16
_CACHE_BLOCKS = 1024
_PROMPT_BLOCKS = 128
_CONFIG = f"""
models:
  - engine: sim
    workers: 1
    block_size: {_BLOCK_SIZE}
    cache_tokens: {_CACHE_BLOCKS * _BLOCK_SIZE}
    profile: {{step_s: 0, prefill_token_s: 0, attention_s: 0}}
"""


async def measure(url: str, rounds: int) -> list[float]:
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def worker() -> Any:
            async with session.get(f"{url}/status") as reply:
                return (await reply.json())["models"][0]["workers"][0]

        completions_url = f"{(await worker())['url']}/v1/completions"

        async def send(tokens: int, resident_blocks: int) -> float:
            body = {"prompt": random.choices(range(100, 40_000), k=tokens), "max_tokens": 1}
            started_s = time.perf_counter()
            async with asyncio.timeout(30), session.post(completions_url, json=body):
                while (await worker())["resident_blocks"] != resident_blocks:
                    await asyncio.sleep(0.001)
            return time.perf_counter() - started_s

        await send((_CACHE_BLOCKS - 1) * _BLOCK_SIZE, _CACHE_BLOCKS - 1)
        # A token past the last whole block evicts one more than is stored, so the count moves.
        return [
            await send(_PROMPT_BLOCKS * _BLOCK_SIZE + number % 2, _CACHE_BLOCKS - number % 2)
            for number in range(rounds)
        ]


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(2), default=500, show_default=True)
def main(rounds: int) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        config.write(_CONFIG)
        config.flush()
        with local_fleet(config.name) as fleet:
            times_ms = [1000 * time_s for time_s in asyncio.run(measure(fleet.url, rounds))]
    p99_ms = statistics.quantiles(times_ms, n=100, method="inclusive")[-1]
    click.echo(
        f"{rounds} evictions of {_PROMPT_BLOCKS} blocks: median {statistics.median(times_ms):.1f} "
        f"ms, 99th percentile {p99_ms:.1f} ms, worst {max(times_ms):.1f} ms"
    )


if __name__ == "__main__":
    main()
