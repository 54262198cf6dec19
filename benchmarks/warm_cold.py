"""Time to first token with a cold prefix and with a warm one, at any OpenAI-compatible URL.

With no URL, it starts a router over two torch workers, and measures through that.
"""

import asyncio
import json
import random
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass

import aiohttp
import click

from warmroute.benchmarks.local_fleet import local_fleet

# Each is one token in common vocabularies.
_WORDS = "time year people way day man thing life world school state family group country".split()  # noqa: SIM905


@dataclass(frozen=True)
class Sample:
    ttft_s: float
    prompt_tokens: int
    # None if the server does not say.
    cached_tokens: int | None


async def _ask(session: aiohttp.ClientSession, model: str, prefix: str, question: str) -> Sample:
    body = {
        "model": model,
        "messages": [
            {"role": "system", "content": prefix},
            {"role": "user", "content": question},
        ],
        "max_tokens": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started_s = time.perf_counter()
    async with session.post("v1/chat/completions", json=body) as reply:
        if not reply.ok:
            raise click.ClickException(f"The server answered {reply.status}: {await reply.text()}")
        chunks = [
            (time.perf_counter() - started_s, json.loads(line.removeprefix(b"data:")))
            async for line in reply.content
            if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]")
        ]
    if not chunks or not (usage := chunks[-1][1].get("usage")):
        raise click.ClickException("The stream ended without its usage")
    details = usage.get("prompt_tokens_details") or {}
    return Sample(chunks[0][0], usage["prompt_tokens"], details.get("cached_tokens"))


async def measure(url: str, prefix_tokens: int, rounds: int) -> dict[str, list[Sample]]:
    """Each round asks two different questions after a prefix that the server has never seen."""
    samples: dict[str, list[Sample]] = {"cold": [], "warm": []}
    async with aiohttp.ClientSession(url.rstrip("/").removesuffix("/v1") + "/") as session:
        async with session.get("v1/models", raise_for_status=True) as reply:
            model = (await reply.json())["data"][0]["id"]
        # Connections and lazy loading are not the cache's doing.
        await _ask(session, model, "Be brief.", "Hello")
        for _ in range(rounds):
            prefix = " ".join(random.choices(_WORDS, k=prefix_tokens))
            samples["cold"].append(await _ask(session, model, prefix, "Which word comes first?"))
            samples["warm"].append(await _ask(session, model, prefix, "Name the last word."))
    return samples


@click.command(help=__doc__)
@click.argument("url", required=False)
@click.option("--prefix-tokens", type=click.IntRange(1), default=2000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(url: str | None, prefix_tokens: int, rounds: int) -> None:
    with ExitStack() as stack:
        url = url or stack.enter_context(local_fleet("--engine", "torch")).url
        try:
            samples = asyncio.run(measure(url, prefix_tokens, rounds))
        except (aiohttp.ClientError, ValueError) as error:
            raise click.ClickException(f"Cannot measure {url}: {error}") from error
    medians_s = {}
    for name, runs in samples.items():
        times_s = [run.ttft_s for run in runs]
        medians_s[name] = statistics.median(times_s)
        click.echo(
            f"{name}: median {medians_s[name]:.3f} s ({min(times_s):.3f} to {max(times_s):.3f}); "
            f"{runs[0].prompt_tokens} prompt tokens, cached {[run.cached_tokens for run in runs]}"
        )
    click.echo(f"cold / warm: {medians_s['cold'] / medians_s['warm']:.1f}")


if __name__ == "__main__":
    main()
