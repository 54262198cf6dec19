"""Spreads virtual-time runs of one workload over the cores."""

import asyncio
import multiprocessing
import signal
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event

from rich.progress import Progress

from warmroute.benchmarks.results import Outcome, Slo, Summary, summarize
from warmroute.benchmarks.virtual import simulate
from warmroute.benchmarks.workload import Workload
from warmroute.workers.engine.profile import Profile


@dataclass(frozen=True)
class Setup:
    """All that a run depends on, but for its policy and speed."""

    workload: Workload
    workers: int
    profile: Profile
    slo: Slo
    timeout_s: float
    seed: int
    regions: int = 1


class Runner:
    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._summaries: dict[tuple[str, float], Summary] = {}
        self.runs = 0

    async def sweep(self, policies: Iterable[str], speeds: Iterable[float]) -> list[Summary]:
        runs = [self.run(policy, speed) for speed in speeds for policy in policies]
        return [summary for summary in await asyncio.gather(*runs) if summary]

    async def run(self, policy: str, speed: float, least_in_slo: float = 0) -> Summary | None:
        """None if the run falls short of `least_in_slo`, in which case it is cut short."""
        summary = self._summaries.get((policy, speed))
        if summary is None:
            self.runs += 1
            loop = asyncio.get_running_loop()
            summary = await loop.run_in_executor(self._pool, _run, policy, speed, least_in_slo)
            if summary is None:
                return None
            self._summaries[policy, speed] = summary
        return summary if summary.in_slo >= least_in_slo else None


@asynccontextmanager
async def open_runner(setup: Setup, progress: Progress) -> AsyncIterator[Runner]:
    # Forking is unsafe beside the progress bar's thread.
    context = multiprocessing.get_context("spawn")
    ended, stop = context.Value("q", 0), context.Event()
    pool = ProcessPoolExecutor(None, context, _adopt, (_Shared(setup, ended, stop),))
    runner = Runner(pool)
    bar = progress.add_task("Simulating", total=None)

    async def show_progress() -> None:
        while True:
            await asyncio.sleep(0.2)
            total = runner.runs * len(setup.workload.requests)
            description = f"Simulating {runner.runs} runs"
            progress.update(bar, completed=ended.value, total=total, description=description)

    showing = asyncio.create_task(show_progress())
    try:
        yield runner
    finally:
        showing.cancel()
        progress.remove_task(bar)
        stop.set()
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Shared:
    setup: Setup
    ended_requests: "Synchronized[int]"
    stop: Event


class _CutShort(Exception):
    pass


# Set once in each process of the pool, so that the workload is sent only once.
_shared: _Shared


def _adopt(shared: _Shared) -> None:
    global _shared
    _shared = shared
    # Ctrl-C reaches the parent too, which sets `stop`.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run(policy: str, speed: float, least_in_slo: float) -> Summary | None:
    setup = _shared.setup
    requests = len(setup.workload.requests)
    ended = missed = 0

    def on_done(outcome: Outcome) -> None:
        nonlocal ended, missed
        ended += 1
        _count(1)
        missed += not setup.slo.met(outcome, setup.profile)
        if (requests - missed) / requests < least_in_slo or _shared.stop.is_set():
            raise _CutShort

    try:
        outcomes = simulate(
            setup.workload,
            policy,
            workers=setup.workers,
            speed=speed,
            profile=setup.profile,
            timeout_s=setup.timeout_s,
            seed=setup.seed,
            regions=setup.regions,
            on_done=on_done,
        )
    except _CutShort:
        _count(requests - ended)
        return None
    return summarize(policy, speed, outcomes, setup.profile, setup.slo)


def _count(requests: int) -> None:
    with _shared.ended_requests.get_lock():
        _shared.ended_requests.value += requests
