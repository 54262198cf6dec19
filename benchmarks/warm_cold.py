"""Time to first token with a cold prefix and with a warm one, at any OpenAI-compatible URL.

With no URL, it starts a router over two torch workers, and measures through that.
"""

import asyncio
import random
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass

import click

from warmroute.benchmarks.endpoint import Endpoint, open_endpoint
from warmroute.benchmarks.local_fleet import local_fleet
from warmroute.benchmarks.prompts import WORDS
from warmroute.benchmarks.scale import TIMEOUT_S
from warmroute.benchmarks.workload import BenchError


@dataclass(frozen=True)
class Sample:
    ttft_s: float
    # None where the server does not say.
    prompt_tokens: int | None
    cached_tokens: int | None


async def _ask(endpoint: Endpoint, prefix: str, question: str) -> Sample:
    sent_s = time.monotonic()
    answer = await endpoint.ask([prefix, "Noted.", question], 1, TIMEOUT_S)
    return Sample(answer.first_token_at_s - sent_s, answer.prompt_tokens, answer.cached_tokens)


async def measure(url: str, prefix_tokens: int, rounds: int) -> dict[str, list[Sample]]:
    """Each round asks two different questions after a prefix that the server has never seen."""
    samples: dict[str, list[Sample]] = {"cold": [], "warm": []}
    # Its trial request pays for connections and lazy loading, which are not the cache's doing.
    async with open_endpoint(url) as endpoint:
        for _ in range(rounds):
            prefix = "".join(random.choices(WORDS, k=prefix_tokens))
            samples["cold"].append(await _ask(endpoint, prefix, "Which word comes first?"))
            samples["warm"].append(await _ask(endpoint, prefix, "Name the last word."))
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
        except BenchError as error:
            raise click.ClickException(str(error)) from error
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
