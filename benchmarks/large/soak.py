"""A long run of unique prompts, disconnects and worker restarts, through a real `warmroute up`.

It passes if no request fails, memory levels off and every count returns to zero. The router's
caches take 30,000 requests to fill, so a short run fails on memory alone. Linux only.
"""

import asyncio
import json
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any

import aiohttp
import click
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from warmroute.benchmarks import MODEL
from warmroute.benchmarks.local_fleet import LocalFleet, local_fleet

_WORKERS = 3
# Ten times the default's pace, so that a few workers take enough text to fill the router's caches.
_PROFILE = {"prefill_token_s": 3.2e-6, "attention_s": 1e-10, "step_s": 0.02}
_SAMPLE_S = 2.0
# The most that memory may grow from the third quarter of the run to the fourth.
_MOST_GROWTH = 0.02
_MOST_CLIENTS = 500
_SETTLE_S = 90
_ERROR = re.compile(r'"error".*?"message": ?"(.*?)"')
_COUNTS = ("queued_requests", "worker_in_flight", "worker_running", "worker_waiting")
_WORDS = "the of and to in is that for it as with was on be by at this have from or".split()  # noqa: SIM905


@dataclass
class Soak:
    outcomes: Counter[str] = field(default_factory=Counter)
    restarts: int = 0
    memory_bytes: list[int] = field(default_factory=list)
    # Those that have not returned to zero, or to where they were before the run.
    counts: dict[str, float] = field(default_factory=dict)

    def memory_mb(self, parts: int) -> list[float]:
        """The mean in each equal part of the run."""
        samples = self.memory_bytes
        ends = [len(samples) * part // parts for part in range(parts + 1)]
        return [
            statistics.mean(samples[start : max(end, start + 1)]) / 1e6
            for start, end in zip(ends, ends[1:], strict=False)  # noqa: RUF007
        ]


def _request(number: int, random: Random) -> tuple[str, dict[str, Any]]:
    words = min(int(random.lognormvariate(7.5, 0.8)), 7000)
    text = f"Text {number}: " + " ".join(random.choices(_WORDS, k=words))
    body: dict[str, Any] = {"model": MODEL, "max_tokens": random.randint(1, 20)}
    body["stream"] = random.random() < 0.8
    if random.random() < 0.8:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    marked = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
    return "/v1/messages", body | {"messages": [{"role": "user", "content": [marked]}]}


async def _ask(session: aiohttp.ClientSession, number: int, soak: Soak) -> None:
    random = Random(number)
    path, body = _request(number, random)
    # One in five hangs up: while it is being read, is queued, is prefilled, or is being answered.
    patience_s = random.expovariate(10) if random.random() < 0.2 else None
    try:
        async with asyncio.timeout(patience_s), session.post(path, json=body) as reply:
            error = _ERROR.search(await reply.text())
            outcome = f"failed with {reply.status} ({error[1]})" if error else "served"
    except TimeoutError:
        outcome = "timed out" if patience_s is None else "hung up"
    except aiohttp.ClientError as error:
        outcome = f"failed with {type(error).__name__}"
    soak.outcomes[outcome] += 1


async def _send(session: aiohttp.ClientSession, per_s: float, until_s: float, soak: Soak) -> None:
    random, places = Random(0), asyncio.Semaphore(_MOST_CLIENTS)
    async with asyncio.TaskGroup() as asks:
        for number in count():
            await asyncio.sleep(random.expovariate(per_s))
            if monotonic() > until_s:
                break
            await places.acquire()
            asks.create_task(_ask(session, number, soak)).add_done_callback(
                lambda _: places.release()
            )


async def _workers_up(session: aiohttp.ClientSession) -> int:
    async with session.get("/status") as reply:
        models = (await reply.json())["models"]
    return sum(worker["usable"] for model in models for worker in model["workers"])


async def _restart(
    session: aiohttp.ClientSession, fleet: LocalFleet, every_s: float, soak: Soak
) -> None:
    for number in cycle(range(_WORKERS)):
        await asyncio.sleep(every_s)
        while await _workers_up(session) < _WORKERS:
            await asyncio.sleep(1)
        for process in fleet.processes():
            with suppress(psutil.NoSuchProcess):
                title = "".join(process.cmdline()[:1]).strip()
                if title.endswith(f"-{number}:worker"):
                    process.kill()
                    soak.restarts += 1


async def _watch(router: psutil.Process, soak: Soak) -> None:
    while True:
        soak.memory_bytes.append(router.memory_info().rss)
        await asyncio.sleep(_SAMPLE_S)


async def _counts(session: aiohttp.ClientSession, router: psutil.Process) -> dict[str, float]:
    async with session.get("/metrics") as reply:
        families = {f.name: f for f in text_string_to_metric_families(await reply.text())}
    counts = {n: sum(each.value for each in families[f"warmroute_{n}"].samples) for n in _COUNTS}
    down = _WORKERS - await _workers_up(session)
    return counts | {"workers down": down, "open files": router.num_fds()}


async def measure(fleet: LocalFleet, duration_s: float, per_s: float, restart_s: float) -> Soak:
    soak, router = Soak(), fleet.router_process()
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    async with aiohttp.ClientSession(fleet.url, connector=connector) as session:
        files = (await _counts(session, router))["open files"]
        chores = [
            asyncio.create_task(chore)
            for chore in (_watch(router, soak), _restart(session, fleet, restart_s, soak))
        ]
        await _send(session, per_s, monotonic() + duration_s, soak)
        for chore in chores:
            chore.cancel()
            with suppress(asyncio.CancelledError):
                await chore
        for _ in range(_SETTLE_S // 2):
            await asyncio.sleep(2)
            counts = await _counts(session, router)
            # The store's files, and a few connections that are kept open, come with first use.
            counts["open files"] = max(counts["open files"] - files - 4 * _WORKERS, 0)
            soak.counts = {name: value for name, value in counts.items() if value}
            if not soak.counts:
                break
    return soak


def problems(soak: Soak) -> Sequence[str]:
    *_, before_mb, last_mb = soak.memory_mb(4)
    found = [f"{name} is {value:g}" for name, value in soak.counts.items()]
    if last_mb > (1 + _MOST_GROWTH) * before_mb:
        found.append(f"memory grew by {last_mb / before_mb - 1:.1%} in the last quarter")
    if failed := soak.outcomes.total() - soak.outcomes["served"] - soak.outcomes["hung up"]:
        found.append(f"{failed:,} requests failed")
    if not soak.restarts:
        found.append("no worker was restarted")
    if not soak.outcomes["served"]:
        found.append("no request was served")
    return found


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0.1), default=20)
@click.option("--rate", type=click.FloatRange(1), default=60, help="Requests a second.")
@click.option("--restart-every", type=click.FloatRange(1), default=60, help="Seconds.")
def main(minutes: float, rate: float, restart_every: float) -> None:
    model = {"model": MODEL, "engine": "sim", "workers": _WORKERS, "profile": _PROFILE}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "fleet.yaml")).write_text(json.dumps({"models": [model]}))
        with local_fleet(str(path)) as fleet:
            soak = uvloop.run(measure(fleet, 60 * minutes, rate, restart_every))
    outcomes = ", ".join(f"{number:,} {name}" for name, number in soak.outcomes.most_common())
    click.echo(f"Requests: {outcomes}. Workers killed: {soak.restarts}.")
    memory = " ".join(f"{mb:.0f}" for mb in soak.memory_mb(10))
    click.echo(f"The router's memory in MB, by tenth of the run: {memory}")
    if found := problems(soak):
        raise click.ClickException("; ".join(found))
    click.echo("Memory has levelled off, and every count is back at zero.")


if __name__ == "__main__":
    main()
