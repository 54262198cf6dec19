"""One run of warmroute's scheduler on a virtual fleet that an operator changes under way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from random import Random

from warmroute.benchmarks.results import Outcome, Summary, summarize
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.virtual import VirtualFleet
from warmroute.benchmarks.workload import BenchError, Request
from warmroute.router.core.job import Upkeep
from warmroute.router.core.scheduler import Scheduler

# How often the operator looks whether a drain or a join is over.
_LOOK_S = 0.5
# From an engine's stop until it serves again, with its weights on a local disk.
RESTART_S = 30.0


@dataclass(frozen=True)
class Row:
    """The figures of the requests that a scenario watches."""

    summary: Summary
    # Of the workers' time, from the start of the watch to its end.
    errand_share: float
    errands: dict[str, int]
    leases_denied: int
    leases_displaced: int
    # The figure that the scenario's target is about.
    score: float


class Stage:
    def __init__(self, setup: Setup, rebalancing: bool) -> None:
        self.setup = setup
        self.scheduler = Scheduler(upkeep=Upkeep(enabled=rebalancing))
        self.fleet = VirtualFleet(
            setup.workload,
            self.scheduler,
            setup.workers,
            setup.profile,
            setup.timeout_s,
            Random(setup.seed),
        )
        self.outcomes: list[Outcome] = []
        # Figures are of the requests that arrive from then until the fleet closes.
        self.watch_from_s = 0.0

    def run(self) -> "Stage":
        self.outcomes = self.fleet.run(1.0)
        return self

    def watched(self, but: Sequence[Request] = ()) -> list[Outcome]:
        others, from_s = set(map(id, but)), self.watch_from_s
        return [o for o in self.outcomes if o.arrival_s >= from_s and id(o.request) not in others]

    def summarize(self, label: str, outcomes: Sequence[Outcome]) -> Summary:
        if not outcomes:
            raise BenchError("The workload is too short for this scenario: nothing is measured.")
        return summarize(label, 1.0, outcomes, self.setup.profile, self.setup.slo)

    def row(self, summary: Summary, score: float) -> Row:
        start_s, end_s = self.watch_from_s, self.fleet.closes_at_s
        if end_s == inf:
            end_s = max(outcome.arrival_s + outcome.ttft_s for outcome in self.outcomes)
        runs = [run for run in self.fleet.errand_runs if start_s <= run.ended_s <= end_s]
        return Row(
            replace(summary, workers=()),
            sum(run.engine_s for run in runs) / (self.setup.workers * (end_s - start_s)),
            dict(Counter(run.errand.reason for run in runs)),
            self.scheduler.leases.denied,
            self.scheduler.leases.displaced,
            score,
        )

    def drain(self, name: str, then: Callable[[], None]) -> None:
        """Stop a worker as soon as the scheduler allows."""

        def stop() -> None:
            self.scheduler.lose(name, self.fleet.clock.now_s)
            self.fleet.stop_worker(name)
            self.fleet.poll()
            then()

        self.scheduler.drain(name, self.fleet.clock.now_s)
        self._when(lambda: self.scheduler.workers[name].drained, stop)

    def join(self, name: str, then: Callable[[], None]) -> None:
        worker = self.fleet.start_worker(name)
        worker.epoch = 1
        self.scheduler.observe(name, worker.snapshot(), self.fleet.clock.now_s)
        self._when(lambda: not self.scheduler.workers[name].warming, then)

    def restart(self, names: Sequence[str], then: Callable[[], None]) -> None:
        """One after another."""
        if not names:
            then()
            return
        clock = self.fleet.clock

        def rejoin() -> None:
            self.join(names[0], lambda: self.restart(names[1:], then))

        self.drain(names[0], lambda: clock.call_at(clock.now_s + RESTART_S, rejoin))

    def bounces(self) -> int:
        """The prompts that an errand carried, and a later one took back to where they had been."""
        size = self.setup.workload.block_tokens
        held: dict[str | None, set[int]] = defaultdict(set)
        carried: dict[int | None, set[int]] = defaultdict(set)
        bounced: set[object] = set()
        served = sorted(self.outcomes, key=lambda outcome: -outcome.arrival_s - outcome.ttft_s)
        for run in self.fleet.errand_runs:
            while served and served[-1].arrival_s + served[-1].ttft_s < run.ended_s:
                outcome = served.pop()
                held[outcome.worker].update(outcome.request.blocks)
            job, worker = run.errand.job, run.errand.worker
            computed = job.digests[size][run.cached_tokens // size :]
            # Conversations that each move once may well share a system prompt.
            earlier = carried[job.home_key if run.errand.reason == "move" else None]
            if held[worker].intersection(earlier.intersection(computed)):
                bounced.add(job.content)
            held[worker].update(computed)
            earlier.update(computed)
        return len(bounced)

    def _when(self, is_so: Callable[[], bool], then: Callable[[], None]) -> None:
        self.fleet.poll()
        if is_so():
            then()
        else:
            self.fleet.clock.call_at(self.fleet.clock.now_s + _LOOK_S, self._when, is_so, then)
