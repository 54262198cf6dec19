"""The two kinds of load test, from a workload to its findings."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich.progress import Progress

from warmroute.benchmarks.endpoint import Endpoint
from warmroute.benchmarks.findings import OURS, Findings
from warmroute.benchmarks.generators import GENERATORS, generate
from warmroute.benchmarks.knee import KNEE_IN_SLO, KNEE_MULTIPLES, Knee, find_knee
from warmroute.benchmarks.live import replay
from warmroute.benchmarks.policies import CONFINED, ENTRIES, POLICIES
from warmroute.benchmarks.results import Summary, floor, summarize
from warmroute.benchmarks.runner import Runner, Setup, open_runner
from warmroute.benchmarks.traces import read_trace
from warmroute.benchmarks.workload import BenchError, Workload


def load_workload(
    source: str, *, workers: int, seed: int, block_tokens: int | None, model: str | None
) -> Workload:
    """`source` is a generator's name, or else a file."""
    if source in GENERATORS:
        return generate(source, workers, seed)
    if not Path(source).exists():
        raise BenchError(f"{source} is not a file or one of: {', '.join(GENERATORS)}.")
    return read_trace(source, block_tokens=block_tokens, model=model)


def choose_policies(names: Sequence[str], regions: int = 1) -> list[str]:
    if unknown := [name for name in names if name not in ENTRIES]:
        choices = ", ".join(name for name in ENTRIES if name not in CONFINED)
        raise BenchError(f"There is no policy {unknown[0]}. Choose from: {choices}.")
    return list(dict.fromkeys(names)) or [*(CONFINED if regions > 1 else ()), *POLICIES]


async def study_virtual(
    setup: Setup,
    profile_name: str,
    policies: Sequence[str],
    speeds: Sequence[float] | None,
    progress: Progress,
) -> Findings:
    """With no `speeds`, find the knee and run around it."""
    notes = list(setup.workload.notes)
    limit = min(setup.profile.context_tokens, setup.profile.cache_tokens)
    if too_long := sum(request.prompt_tokens >= limit for request in setup.workload.requests):
        notes.append(f"{too_long:,} prompts exceed the engine's {limit:,} tokens, and always fail.")
    knee = our_knee = None
    async with open_runner(setup, progress) as runner:
        if speeds is None:
            if OURS in policies:
                knee, our_knee = await asyncio.gather(
                    peer_knee(runner, policies), find_knee(runner.run, [OURS])
                )
                if our_knee is None:
                    notes.append(f"{OURS} has no knee between speeds 1/1024 and 1024.")
            else:
                knee = await peer_knee(runner, policies)
            speeds = speeds_around(knee, KNEE_MULTIPLES)
        summaries = await runner.sweep(policies, speeds)
    fleet = f"{setup.workers} workers" + f" in {setup.regions} regions" * (setup.regions > 1)
    setting = (
        f"{len(setup.workload.requests):,} requests in virtual time on {fleet}, "
        f"profile {profile_name}, seed {setup.seed}, timeout {setup.timeout_s:g} s"
    )
    return Findings(
        setup.workload.name, setting, True, summaries, _floor(setup), notes, knee, our_knee
    )


async def peer_knee(runner: Runner, policies: Sequence[str]) -> Knee:
    # The list opens with its weakest rules. A strong one in the lead saves runs.
    peers = [policy for policy in reversed(policies) if ENTRIES[policy].peer]
    if not peers:
        raise BenchError("--knee needs at least one peer among the policies.")
    knee = await find_knee(runner.run, peers)
    if knee is None:
        raise BenchError(
            f"There is no knee between speeds 1/1024 and 1024: the peers keep {KNEE_IN_SLO:.0%} "
            "in SLO at all of them, or at none. Use fewer workers or a longer workload if it is "
            "too light, or a faster profile if it is too heavy."
        )
    return knee


def speeds_around(knee: Knee, multiples: Sequence[float]) -> list[float]:
    return [float(f"{knee.speed * multiple:.6g}") for multiple in multiples]


async def study_live(
    setup: Setup, endpoint: Endpoint, speeds: Sequence[float], progress: Progress
) -> Findings:
    workload, summaries, notes = setup.workload, [], list(setup.workload.notes)
    for speed in speeds:
        summary, remarks = await measure(setup, endpoint, endpoint.url.authority, speed, progress)
        summaries.append(summary)
        notes += [f"At speed {speed:g}: {remark}" for remark in remarks]
    setting = (
        f"{len(workload.requests):,} requests to {endpoint.url}, model {endpoint.model}, "
        f"timeout {setup.timeout_s:g} s"
    )
    return Findings(workload.name, setting, False, summaries, _floor(setup), notes)


async def measure(
    setup: Setup, endpoint: Endpoint, name: str, speed: float, progress: Progress
) -> tuple[Summary, list[str]]:
    """One live run, and any notes on it."""
    bar = progress.add_task(f"Replaying at speed {speed:g}", total=len(setup.workload.requests))
    on_done = partial(progress.advance, bar)
    result = await replay(
        setup.workload, endpoint, speed=speed, timeout_s=setup.timeout_s, on_done=on_done
    )
    progress.remove_task(bar)
    return summarize(name, speed, result.outcomes, setup.profile, setup.slo), result.notes()


def _floor(setup: Setup) -> Summary:
    return summarize("floor", 0, floor(setup.workload, setup.profile), setup.profile, setup.slo)
