"""What a large fleet costs its router: the time of a decision, memory, and heartbeats.

Each worker caches 430,000 tokens in blocks of 16. The engines are simulated; the scheduler, the
agents' heartbeats and gRPC are the real ones. Times are CPU time.
"""

import gc
import statistics
from collections.abc import Sequence
from time import thread_time

import click
import numpy as np
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from warmroute.benchmarks.large import beats
from warmroute.benchmarks.large.decisions import Phase, Rig, kept_bytes
from warmroute.benchmarks.large.traffic import CACHE_TOKENS
from warmroute.router.process import tune_process

PARTS = ("decisions", "heartbeats")
# New tokens a second for each worker, of the 31,000 that it can prefill.
_CALM_TOKENS_PER_S = 10_000
# About this part of a prompt is not cached.
_NEW_PART = 0.45


def _row(title: str, phase: Phase) -> list[str]:
    total_s = sum(map(sum, phase.times_s.values()))
    figures_s = [*np.quantile(phase.decisions_s, (0.5, 0.99, 1)), total_s / max(phase.placed, 1)]
    queued = f"{statistics.median(phase.queued):,.0f}"
    return [title, queued, *(f"{each_s * 1e6:,.0f}" for each_s in figures_s)]


def _decisions(workers: int, tokens: int, turnovers: float, jobs: int, queued: int) -> None:
    tune_process()
    console, rig = Console(), Rig(workers, tokens)
    per_s = workers * _CALM_TOKENS_PER_S / (_NEW_PART * tokens)
    rig.run(int(turnovers * workers * CACHE_TOKENS / (_NEW_PART * tokens)), 1.5 * per_s)
    rig.run(jobs // 4, per_s)
    calm = rig.run(jobs, per_s)
    total, text = kept_bytes(rig.scheduler)
    fill = rig.fill
    started_s = thread_time()
    gc.collect()
    collection_s = thread_time() - started_s
    growing = rig.run(queued, 100 * per_s)
    long = rig.run(jobs, 10 * per_s, queued)

    table = Table("", "Queued", "p50", "p99", "Most", "All calls, a request", box=box.SIMPLE_HEAD)
    table.title = f"A decision on {workers} workers, in µs"
    table.add_row(*_row("Calm", calm))
    table.add_row(*_row("A burst", growing)[:-1], "")
    table.add_row(*_row("A long queue", long))
    console.print(table)
    for title, phase in (("Calm", calm), ("A long queue", long)):
        means = (f"{name} {np.mean(each) * 1e6:.0f}" for name, each in phase.times_s.items())
        console.print(f"{title}, mean µs by call: {', '.join(sorted(means))}")
    console.print(
        f"With caches {fill:.0%} full the scheduler keeps {total / 1e6:.0f} MB, of which "
        f"{text / 1e6:.0f} MB is prompts' text. A full garbage collection, of the simulated "
        f"engines too, takes {collection_s * 1e3:.0f} ms."
    )


def _heartbeats(workers: int, steps_tokens: Sequence[int], duration_s: float) -> None:
    table = Table("Step", "Tokens a second, each", "Heartbeats a second", "Of a core")
    table.title, table.box = f"Heartbeats of {workers} workers", box.SIMPLE_HEAD
    for step_tokens in steps_tokens:
        found = uvloop.run(beats.measure(workers, step_tokens, duration_s))
        rates = (f"{each:,.0f}" for each in (found.tokens_per_s, found.heartbeats_per_s))
        table.add_row(f"{step_tokens:,} tokens", *rates, f"{found.core_share:.1%}")
    Console().print(table)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--workers", type=click.IntRange(1, 4096), default=256)
@click.option("--prompt-tokens", type=click.IntRange(64), default=8000, help="About the mean.")
@click.option(
    "--turnovers",
    type=click.FloatRange(0),
    default=1.5,
    help="How many times the caches fill beforehand. The history is full after 4.",
)
@click.option("--requests", type=click.IntRange(10), default=5000, help="For each row.")
@click.option("--queued", type=click.IntRange(10), default=10_000)
@click.option(
    "--step-tokens",
    type=click.IntRange(16),
    multiple=True,
    default=(8192, 2048),
    help="What an engine prefills between events.",
)
@click.option("--seconds", type=click.FloatRange(1), default=8, help="Of heartbeats.")
def main(
    parts: Sequence[str],
    workers: int,
    prompt_tokens: int,
    turnovers: float,
    requests: int,
    queued: int,
    step_tokens: Sequence[int],
    seconds: float,
) -> None:
    if "heartbeats" in parts:
        _heartbeats(workers, step_tokens, seconds)
    if "decisions" in parts:
        _decisions(workers, prompt_tokens, turnovers, requests, queued)


if __name__ == "__main__":
    main()
