"""Races real router programs over the same engines, each beside its virtual-time prediction.

The engines must be vLLM's, on this machine, idle, publishing KV events, and started with
VLLM_SERVER_DEV_MODE=1 so that their caches can be emptied between runs.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.progress import Progress

from warmroute.benchmarks.endpoint import open_endpoint
from warmroute.benchmarks.findings import FIGURES, OURS, format_seconds
from warmroute.benchmarks.knee import Knee
from warmroute.benchmarks.local_fleet import LocalFleet, local_fleet
from warmroute.benchmarks.peer_programs import Peer, peer_program
from warmroute.benchmarks.policies import POLICIES
from warmroute.benchmarks.profiles import fit_profile
from warmroute.benchmarks.results import Summary
from warmroute.benchmarks.runner import Setup, open_runner
from warmroute.benchmarks.study import choose_policies, measure, peer_knee, speeds_around
from warmroute.benchmarks.terminal import new_table, show
from warmroute.benchmarks.workload import BenchError
from warmroute.workers.discovery import Engine, EventSource
from warmroute.workers.engine.profile import Profile

# By URL.
Engines = Mapping[str, Engine]


class Entrant(NamedTuple):
    start: Callable[[Engines], AbstractContextManager[LocalFleet | Peer]]
    # The policy that stands for it in virtual time.
    rule: str


def _warmroute(engines: Engines) -> AbstractContextManager[LocalFleet]:
    return local_fleet(*(f"--attach={url}" for url in engines))


def _cache_aware(engines: Engines, program: str, *options: str) -> AbstractContextManager[Peer]:
    return peer_program(program, list(engines), "--policy", "cache_aware", *options)


def _kv_aware(engines: Engines) -> AbstractContextManager[Peer]:
    options = ["--policy", "kv_aware"]
    for url, engine in engines.items():
        cache = engine.caches[0]
        if not isinstance(cache.events, EventSource):
            raise BenchError(f"kv_aware cannot follow the engine at {url}: {cache.events}")
        options += ["--kv-event-source", f"{url}={cache.events.endpoint}"]
        if cache.events.replay_endpoint:
            options += ["--kv-event-replay-source", f"{url}={cache.events.replay_endpoint}"]
    options += ["--kv-event-model", cache.model, "--kv-event-block-size", str(cache.block_size)]
    return peer_program("vllm-router", list(engines), *options)


ENTRANTS = {
    OURS: Entrant(_warmroute, OURS),
    "smg": Entrant(lambda engines: _cache_aware(engines, "smg"), "smg"),
    # A fast clock makes its default poll, every 10 s, staler than it would be in life.
    "smg-quick-poll": Entrant(
        lambda engines: _cache_aware(engines, "smg", "--load-monitor-interval", "1"), "smg"
    ),
    "vllm-router": Entrant(lambda engines: _cache_aware(engines, "vllm-router"), "vllm-router"),
    "vllm-router-kv": Entrant(_kv_aware, "vllm-router-kv"),
}


@dataclass(frozen=True)
class Heat:
    """One router at one speed."""

    live: Summary
    # None for a program whose rule is not simulated.
    predicted: Summary | None
    notes: Sequence[str]


@dataclass(frozen=True)
class Race:
    profile: Profile
    knee: Knee | None
    heats: Sequence[Heat]


async def run_race(
    setup: Setup,
    urls: Sequence[str],
    entrants: Sequence[str],
    *,
    speeds: Sequence[float],
    knee_multiples: Sequence[float],
    progress: Progress,
    on_heat: Callable[[Heat], None],
) -> Race:
    """With no `speeds`, run at multiples of the knee that virtual time gives for these engines."""
    engines = {}
    for url in urls:
        # Its trial request also pays each engine's first-request costs before any heat does.
        async with open_endpoint(url) as endpoint:
            engines[url] = await endpoint.engine()
    async with open_endpoint(urls[0]) as endpoint:
        setup = replace(setup, profile=await fit_profile(endpoint, setup.profile))

    # All simulation ends before the first heat, which needs the cores.
    knee = None
    async with open_runner(setup, progress) as runner:
        if not speeds:
            knee = await peer_knee(runner, choose_policies([]))
            speeds = speeds_around(knee, knee_multiples)
        rules = {ENTRANTS[name].rule for name in entrants} & POLICIES.keys()
        predictions = {(s.policy, s.speed): s for s in await runner.sweep(rules, speeds)}

    heats = []
    for speed in speeds:
        for name in entrants:
            for url in urls:
                await _empty_cache(url)
            with ENTRANTS[name].start(engines) as router:
                async with open_endpoint(router.url, model=engines[urls[0]].models[0]) as endpoint:
                    live, notes = await measure(setup, endpoint, name, speed, progress)
            heats.append(Heat(live, predictions.get((ENTRANTS[name].rule, speed)), notes))
            on_heat(heats[-1])
    return Race(setup.profile, knee, heats)


async def _empty_cache(url: str) -> None:
    async with open_endpoint(url) as endpoint, asyncio.timeout(60):
        while True:
            async with endpoint.session.post(endpoint.url / "reset_prefix_cache") as reply:
                if not reply.ok:
                    raise BenchError(f"The engine at {url} needs VLLM_SERVER_DEV_MODE=1.")
                # It refuses while an abandoned request still holds blocks.
                if (await reply.json())["success"]:
                    return
            await asyncio.sleep(0.1)


def show_race(setup: Setup, race: Race) -> None:
    tables = []
    for speed in dict.fromkeys(heat.live.speed for heat in race.heats):
        table = new_table(f"Speed {speed:g}", (figure.heading for figure in FIGURES))
        for heat in race.heats:
            if heat.live.speed == speed:
                table.add_row(heat.live.policy, *(f.text(heat.live) for f in FIGURES), style="bold")
                if heat.predicted:
                    table.add_row("  simulated", *(f.text(heat.predicted) for f in FIGURES))
        tables.append(table)
    workload = setup.workload
    heading = [
        f"{workload.name}: measured live, each above its simulation",
        f"{len(workload.requests):,} requests on {setup.workers} engines, "
        f"timeout {setup.timeout_s:g} s",
    ]
    show(heading, tables, [*_remarks(race), *workload.notes])


def _remarks(race: Race) -> Iterator[str]:
    if race.knee:
        yield f"The simulated knee is speed {race.knee.speed:g}, set by {race.knee.policy}."
    for heat in race.heats:
        live, predicted = heat.live, heat.predicted
        where = f"At speed {live.speed:g}, {live.policy}"
        peers = [h.live for h in race.heats if h.live.speed == live.speed and h.live.policy != OURS]
        if live.policy == OURS and peers:
            best = min(peers, key=lambda summary: summary.ttft_mean_s)
            yield (
                f"{where} has {live.ttft_mean_s / best.ttft_mean_s:.2f}x the mean TTFT of the best "
                f"peer, {best.policy} ({format_seconds(best.ttft_mean_s)} s)."
            )
        if predicted:
            yield (
                f"{where}: the simulation is off by "
                f"{100 * (predicted.hit_share - live.hit_share):+.1f} points of hit share and "
                f"{predicted.ttft_mean_s / live.ttft_mean_s - 1:+.0%} of mean TTFT."
            )
        yield from (f"{where}: {note}" for note in heat.notes)
