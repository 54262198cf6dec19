"""Races real router programs over the same engines, each beside its virtual-time prediction.

The engines must be vLLM's, on this machine, idle, publishing KV events over TCP, and started
with VLLM_SERVER_DEV_MODE=1 so that their caches can be emptied between runs.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import psutil
from rich.progress import Progress

from warmroute.benchmarks.endpoint import open_endpoint
from warmroute.benchmarks.findings import FIGURES, OURS, format_seconds
from warmroute.benchmarks.knee import Knee
from warmroute.benchmarks.local_fleet import LocalFleet, local_fleet
from warmroute.benchmarks.peer_programs import Peer, peer_program
from warmroute.benchmarks.prediction import SEEDS, Frictions, predict
from warmroute.benchmarks.profiles import fit_profile, probe
from warmroute.benchmarks.results import Summary
from warmroute.benchmarks.runner import Setup, open_runner
from warmroute.benchmarks.study import choose_policies, measure, peer_knee, speeds_around
from warmroute.benchmarks.terminal import new_table, show
from warmroute.benchmarks.workload import BenchError
from warmroute.workers.discovery import Engine, EventSource
from warmroute.workers.engine.profile import Profile

# With more of the machine in use, processes wait for a core, which virtual time leaves out.
_BUSY_SHARE = 0.7

# By URL.
Engines = Mapping[str, Engine]


class Entrant(NamedTuple):
    start: Callable[[Engines], AbstractContextManager[LocalFleet | Peer]]
    # The policy that stands for it in virtual time.
    rule: str
    poll_s: float = 1.0
    # Whether it runs when no router is named.
    default: bool = True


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


def _smg(engines: Engines, *options: str) -> AbstractContextManager[Peer]:
    # On a fast clock its default poll, every 10 s, would be far staler than it is in life.
    return _cache_aware(engines, "smg", "--load-monitor-interval", "1", *options)


ENTRANTS = {
    OURS: Entrant(_warmroute, OURS),
    "smg": Entrant(_smg, "smg"),
    "vllm-router": Entrant(lambda engines: _cache_aware(engines, "vllm-router"), "vllm-router"),
    "vllm-router-kv": Entrant(_kv_aware, "vllm-router-kv"),
    "smg-slow-poll": Entrant(
        lambda engines: _cache_aware(engines, "smg"), "smg", poll_s=10, default=False
    ),
}


@dataclass(frozen=True)
class Heat:
    """One router at one speed."""

    live: Summary
    predicted: Summary
    # The lowest and the highest mean TTFT among the prediction's runs.
    predicted_range_s: tuple[float, float]
    frictions: Frictions
    duration_s: float
    # Of all the machine's cores.
    busy_share: float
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

    knee = None
    if not speeds:
        async with open_runner(setup, progress) as runner:
            knee = await peer_knee(runner, choose_policies([]))
        speeds = speeds_around(knee, knee_multiples)

    heats = []
    for speed in speeds:
        for name in entrants:
            heats.append(await _run_heat(setup, engines, name, speed, progress))
            on_heat(heats[-1])
    return Race(setup.profile, knee, heats)


async def _run_heat(
    setup: Setup, engines: Engines, name: str, speed: float, progress: Progress
) -> Heat:
    entrant, model = ENTRANTS[name], next(iter(engines.values())).models[0]
    for url in engines:
        await _empty_cache(url)
    typical_tokens = round(fmean(request.prompt_tokens for request in setup.workload.requests))
    with entrant.start(engines) as router:
        async with open_endpoint(router.url, model=model) as endpoint:
            trip_s, template_tokens = await probe(endpoint, setup.profile, typical_tokens)
            started_s, _ = time.monotonic(), psutil.cpu_percent()
            live, notes = await measure(setup, endpoint, name, speed, progress)
            duration_s, busy_share = time.monotonic() - started_s, psutil.cpu_percent() / 100
    if busy_share > _BUSY_SHARE:
        notes.append(f"The cores were {busy_share:.0%} busy. Use a slower clock.")
    frictions = Frictions(trip_s, template_tokens, entrant.poll_s)
    predicted, range_s = predict(setup, entrant.rule, speed, frictions)
    return Heat(live, predicted, range_s, frictions, duration_s, busy_share, notes)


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
        low_s, high_s = map(format_seconds, heat.predicted_range_s)
        yield (
            f"{where}: the simulation is off by "
            f"{100 * (predicted.hit_share - live.hit_share):+.1f} points of hit share and "
            f"{predicted.ttft_mean_s / live.ttft_mean_s - 1:+.0%} of mean TTFT "
            f"({low_s} to {high_s} s over {len(SEEDS)} seeds)."
        )
        trip_ms = 1000 * heat.frictions.trip_s
        yield f"{where}: a request spent {trip_ms:.1f} ms outside the engine when idle."
        yield from (f"{where}: {note}" for note in heat.notes)
