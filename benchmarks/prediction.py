"""Predicts a live run in virtual time, allowing for what sets a live fleet apart."""

import math
from dataclasses import dataclass, replace
from itertools import count, islice
from random import Random
from statistics import fmean
from typing import Any, cast

from warmroute.benchmarks.policies import POLICIES, Policy
from warmroute.benchmarks.results import Outcome, Summary, summarize
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.virtual import VirtualFleet
from warmroute.benchmarks.workload import Workload
from warmroute.protos.heartbeat_pb2 import Heartbeat, Load

# Past the knee, chance decides when a cache starts to thrash, so several runs are pooled.
SEEDS = range(5)


@dataclass(frozen=True)
class Frictions:
    """None of these is measured under load."""

    # A request's time outside the engine's steps.
    trip_s: float
    # What the chat template adds to a prompt.
    template_tokens: int
    # How often the router learns an engine's own count of its load.
    poll_s: float


def predict(
    setup: Setup, rule: str, speed: float, frictions: Frictions
) -> tuple[Summary, tuple[float, float]]:
    """The pooled runs, and the lowest and highest of their mean TTFTs."""
    workload = _templated(setup.workload, frictions.template_tokens)

    def run(random: Random) -> list[Outcome]:
        policy = Polled(POLICIES[rule].build(Random(random.random())), frictions.poll_s)
        return VirtualFleet(
            workload,
            cast(Policy, policy),
            setup.workers,
            setup.profile,
            setup.timeout_s,
            random,
            dispatch_s=frictions.trip_s,
        ).run(speed)

    runs = [run(Random(seed)) for seed in SEEDS]
    means_s = [fmean(outcome.ttft_s for outcome in outcomes) for outcomes in runs]
    pooled = summarize(rule, speed, [o for each in runs for o in each], setup.profile, setup.slo)
    failed = round(pooled.failed / len(runs))
    summary = replace(pooled, requests=len(runs[0]), failed=failed, workers=())
    return summary, (min(means_s), max(means_s))


class Polled:
    """A policy that hears of blocks at once, but of load only as it stood at the last poll."""

    def __init__(self, policy: Policy, poll_s: float) -> None:
        self._policy = policy
        self._poll_s = poll_s
        # By worker: the number of the last poll, the load then, and the load now.
        self._loads: dict[str, tuple[int, Load, Load]] = {}

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None:
        poll = int(now_s / self._poll_s)
        last_poll, polled, latest = self._loads.get(name, (poll, Load(), Load()))
        if poll != last_poll:
            polled = latest
        self._loads[name] = poll, polled, heartbeat.load
        stale = Heartbeat()
        stale.CopyFrom(heartbeat)
        stale.load.CopyFrom(polled)
        self._policy.observe(name, stale, now_s)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


def _templated(workload: Workload, template_tokens: int) -> Workload:
    """The template's whole blocks are always cached. The rest lengthens each prompt's own tail."""
    size, unique = workload.block_tokens, count()
    if not (extra_tokens := template_tokens % size):
        return workload
    requests = []
    for request in workload.requests:
        tokens = request.prompt_tokens + extra_tokens
        kept = request.blocks[: request.prompt_tokens // size]
        tail = islice(unique, math.ceil(tokens / size) - len(kept))
        requests.append(replace(request, prompt_tokens=tokens, blocks=(*kept, *tail)))
    return replace(workload, requests=requests)
