"""Leases, drains and restarts on weightless vLLM, each with upkeep on and off.

`make upkeep` prints the figures. The tests run the same scenarios on smaller caches.
"""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle
from time import monotonic

import click
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleet import chat, run_fleet
from tests.support.vllm import weightless_fleet
from tests.support.watching import eventually
from warmroute.benchmarks.prompts import WORDS
from warmroute.router.core.job import Upkeep
from warmroute.workers.engine.profile import DEFAULT_PROFILE, PROFILES

QUESTION_TOKENS = 24
WAIT_S = 300


@dataclass(frozen=True)
class LeaseFigures:
    returns: int
    hit_share: float
    errands: int
    # Of the time that the engines' steps take by their profile, with a step to each errand.
    errand_time_share: float


@dataclass(frozen=True)
class ChangeFigures:
    requests: int
    failed: int
    # Cached tokens over prompt tokens: before the change, and from its start until every document
    # has been asked about once after its end.
    hit_share_before: float
    hit_share: float
    errands: int

    @property
    def kept(self):
        return self.hit_share / self.hit_share_before


class Rig:
    """A router of its own in front of engines that it empties first."""

    def __init__(self, fleet, engines):
        self.fleet = fleet
        self.engines = {f"v{number}": engine for number, engine in enumerate(engines)}
        self.block_size = engines[0].block_size
        self.cache_tokens = sum(e.capacity_blocks * e.block_size for e in engines)
        self.random = random.Random(0)
        self._agents = {}

    def words(self, count):
        return "".join(self.random.choices(WORDS, k=count))

    def question(self, document, output_tokens, **marker):
        system = {"role": "system", "content": [{"type": "text", "text": document, **marker}]}
        request = chat(self.words(QUESTION_TOKENS), max_tokens=output_tokens, stream=True)
        return request | {"messages": [system, *request["messages"]]}

    async def start_cold(self, name):
        engine, others = self.engines[name], set(self.fleet.addresses)
        await asyncio.to_thread(engine.reset_cache)
        # An idle engine does not publish its reset.
        await asyncio.to_thread(engine.post, "/v1/completions", {"prompt": [1], "max_tokens": 1})
        running = await self.fleet.attach(name, engine.url)
        self._agents[name] = running, self.fleet.addresses - others
        await eventually(lambda: not self.fleet.view(name).warming, WAIT_S)

    async def drain(self, name):
        async with self.fleet.http.post(f"{self.fleet.url}/admin/workers/{name}/drain") as reply:
            reply.raise_for_status()
        await eventually(lambda: self.fleet.view(name).drained, WAIT_S)

    async def restart(self, name):
        """What the router sees when Serve replaces a replica. The engine's process is kept."""
        running, addresses = self._agents[name]
        self.fleet.addresses -= addresses
        self.fleet.router.set_agents(self.fleet.addresses)
        await eventually(lambda: name in self.fleet.pool.departed, WAIT_S)
        await running.aclose()
        await self.start_cold(name)

    async def engine_counts(self):
        """The steps that the engines have taken, and the tokens in them."""
        totals = Counter()
        for engine in self.engines.values():
            async with self.fleet.http.get(f"{engine.url}/metrics") as reply:
                for family in text_string_to_metric_families(await reply.text()):
                    for sample in family.samples:
                        totals[sample.name] += sample.value
        return [totals[f"vllm:iteration_tokens_total_{part}"] for part in ("count", "sum")]


@asynccontextmanager
async def _rig(engines, enabled):
    async with run_fleet(upkeep=Upkeep(enabled=enabled)) as fleet:
        rig = Rig(fleet, engines)
        for name in rig.engines:
            await rig.start_cold(name)
        yield rig


async def leases_under_pressure(
    engines, enabled, profile, *, leases, lifetimes, prompt_tokens, output_tokens
):
    """Leases total a third of the cache. Four times the cache passes before each one returns."""
    async with _rig(engines, enabled) as rig:
        fleet = rig.fleet
        document_tokens = rig.cache_tokens // 3 // leases
        documents = [rig.words(document_tokens) for _ in range(leases)]
        between = -(-4 * rig.cache_tokens // (leases * prompt_tokens))
        marker = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

        def requests():
            for lifetime in range(lifetimes + 1):
                for document in documents:
                    yield rig.question(document, output_tokens, **marker), lifetime > 0
                    for _ in range(between):
                        yield rig.question(rig.words(prompt_tokens), output_tokens), False

        async def client():
            for request, is_return in waiting:
                served = await fleet.serve(**request)
                if is_return:
                    hits.append(served.cached_tokens > document_tokens - rig.block_size)

        hits, waiting, before = [], requests(), await rig.engine_counts()
        await asyncio.gather(*(client() for _ in range(2 * len(engines))))
        await fleet.drained()
        steps, tokens = (a - b for a, b in zip(await rig.engine_counts(), before, strict=True))
        errands = await fleet.metric("errands_total")
        errand_tokens = await fleet.metric("errand_tokens_total")
        share = (errands * profile.step_s + errand_tokens * profile.prefill_token_s) / (
            steps * profile.step_s + tokens * profile.prefill_token_s
        )
        return LeaseFigures(len(hits), sum(hits) / len(hits), int(errands), share)


async def drain_one(rig):
    await rig.drain(max(rig.engines, key=lambda name: rig.fleet.view(name).resident_blocks))


async def restart_all(rig):
    for name in rig.engines:
        await rig.restart(name)


async def change_under_traffic(engines, enabled, change, *, documents, output_tokens):
    """Clients ask about documents in turn. These fill 60% of all the caches but one."""
    async with _rig(engines, enabled) as rig:
        fleet = rig.fleet
        room_tokens = rig.cache_tokens * (len(engines) - 1) // len(engines)
        texts = cycle([rig.words(int(0.6 * room_tokens / documents)) for _ in range(documents)])
        # A task for each request, in the order of sending.
        sent, last = [], None

        async def client():
            while last is None or len(sent) < last:
                started_s = monotonic()
                request = rig.question(next(texts), output_tokens)
                sent.append(task := asyncio.create_task(fleet.serve(**request)))
                await asyncio.wait([task])
                # Half load, whatever the machine's speed.
                await asyncio.sleep(monotonic() - started_s)

        async with asyncio.TaskGroup() as clients:
            for _ in engines:
                clients.create_task(client())
            await eventually(lambda: len(sent) >= 4 * documents, WAIT_S)
            first = len(sent)
            await change(rig)
            last = len(sent) + documents

        def hit_share(tasks):
            served = [task.result() for task in tasks if not task.exception()]
            return sum(s.cached_tokens for s in served) / sum(s.prompt_tokens for s in served)

        failed = sum(isinstance(task.exception(), openai.APIError) for task in sent)
        assert failed == sum(task.exception() is not None for task in sent)
        # A request that only a retry saved counts too.
        failed += int(await fleet.metric("worker_failures_total"))
        before, during = hit_share(sent[2 * documents : first]), hit_share(sent[first:])
        errands = int(await fleet.metric("errands_total"))
        return ChangeFigures(len(sent) - first, failed, before, during, errands)


async def _report(engines, profile):
    workers = len(engines)
    for enabled in (True, False):
        mode = f"upkeep {'on ' if enabled else 'off'}"
        sizes = {"leases": 8 * workers, "lifetimes": 4, "prompt_tokens": 2000, "output_tokens": 32}
        held = await leases_under_pressure(engines, enabled, profile, **sizes)
        print(
            f"leases      {mode}  {held.hit_share:6.1%} of {held.returns} returns hit; "
            f"{held.errands} errands took {held.errand_time_share:.1%} of engine time"
        )
        for change in (drain_one, restart_all):
            sizes = {"documents": 10 * workers, "output_tokens": 32}
            moved = await change_under_traffic(engines, enabled, change, **sizes)
            print(
                f"{change.__name__:11} {mode}  {moved.kept:6.1%} of the hit share kept "
                f"({moved.hit_share_before:.1%} to {moved.hit_share:.1%}); "
                f"{moved.failed} of {moved.requests} requests failed; {moved.errands} errands"
            )


@click.command(help=__doc__)
@click.option("--workers", type=click.IntRange(2, 8), default=4, show_default=True)
@click.option("--cache-tokens", type=click.IntRange(16384), default=32768, show_default=True)
def main(workers, cache_tokens):
    profile = PROFILES[DEFAULT_PROFILE]
    print(
        f"{workers} weightless vLLM engines, {cache_tokens:,} tokens each, {DEFAULT_PROFILE} steps"
    )
    sizes = {"capacity_blocks": cache_tokens // 16, "context_tokens": cache_tokens // 2}
    with weightless_fleet(workers, profile=profile, **sizes) as engines:
        asyncio.run(_report(engines, profile))


if __name__ == "__main__":
    main()
