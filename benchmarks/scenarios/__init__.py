"""Situations in which rebalancing or fair shares should show, each with a target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scenarios import loads
from warmroute.benchmarks.scenarios.stage import Row, Stage
from warmroute.benchmarks.workload import BenchError, Request
from warmroute.router.core.job import Mark

ON, OFF = "rebalancing on", "rebalancing off"
# Figures cover a change of workers and this long after it, and are compared with as long before.
_AROUND_S = 60.0


def _stage(setup: Setup, label: str) -> Stage:
    return Stage(setup, rebalancing=label != OFF)


def _mean_ttft(stage: Stage, label: str, but: Sequence[Request] = ()) -> Row:
    summary = stage.summarize(label, stage.run().watched(but))
    return stage.row(summary, summary.ttft_mean_s)


def _p99_ttft(stage: Stage, label: str, background: Setup) -> Row:
    summary = stage.summarize(label, stage.run().watched(but=background.workload.requests))
    return stage.row(summary, summary.ttft_p99_s)


def _leases(setup: Setup, label: str) -> Row:
    stage = _stage(loads.adding(setup, loads.leased_documents(setup)), label).run()
    marked = [outcome for outcome in stage.outcomes if outcome.request.marks]
    # A document's requests are listed together, in order.
    returns = [
        outcome
        for before, outcome in pairwise(marked)
        if before.request.session == outcome.request.session
    ]
    summary, size = stage.summarize(label, returns), setup.workload.block_tokens
    hits = sum(o.cached_tokens > o.request.marks[0].tokens - size for o in returns)
    return stage.row(summary, hits / len(returns))


def _marked(setup: Setup, label: str) -> Row:
    marked = (
        replace(request, marks=[Mark(request.prompt_tokens, loads.LIFETIME_S)])
        for request in setup.workload.requests
    )
    return _mean_ttft(_stage(loads.with_requests(setup, marked), label), label)


def _take_out(setup: Setup, label: str, restart: bool) -> Row:
    if setup.workers < 2:
        raise BenchError("This scenario needs at least two workers.")
    stage = _stage(setup, label)
    clock, names = stage.fleet.clock, list(stage.fleet.workers)
    start_s = stage.watch_from_s = 0.4 * loads.span_s(setup)

    def close() -> None:
        stage.fleet.closes_at_s = clock.now_s + _AROUND_S

    if restart:
        clock.call_at(start_s, stage.restart, names, close)
    else:
        clock.call_at(start_s, stage.drain, names[0], close)
    summary = stage.summarize(label, stage.run().watched())
    before = [o for o in stage.outcomes if start_s - _AROUND_S <= o.arrival_s < start_s]
    earlier = stage.summarize(label, before).hit_share
    return stage.row(summary, summary.hit_share / earlier if earlier else 1.0)


def _hot_prefix(setup: Setup, label: str) -> Row:
    start_s = 2 * _AROUND_S
    end_s = start_s + loads.ROLLOUT_S
    stage = _stage(loads.adding(setup, loads.rollout(setup, start_s, end_s)), label)
    stage.watch_from_s, stage.fleet.closes_at_s = start_s, end_s
    return _p99_ttft(stage, label, setup)


def _join(setup: Setup, label: str) -> Row:
    start_s = 2 * _AROUND_S
    end_s = start_s + _AROUND_S / 2
    stage = _stage(loads.adding(setup, loads.assistants(setup, end_s)), label)
    stage.watch_from_s, stage.fleet.closes_at_s = start_s, end_s
    stage.fleet.clock.call_at(start_s, stage.join, f"worker-{setup.workers}", lambda: None)
    return _p99_ttft(stage, label, setup)


def _eviction(setup: Setup, label: str) -> Row:
    end_s, profile = loads.span_s(setup), setup.profile
    serving = (setup.workers + 1) // 2
    # Each job reads as much as its workers' caches hold, at half of the speed that they could.
    rate, tokens = serving * 0.5 / profile.prefill_token_s, serving * profile.cache_tokens
    batch = [
        replace(request, adapter=loads.ADAPTER)
        for start_s in range(120, int(end_s), 120)
        for request in loads.unshared(setup, rate, start_s, start_s + tokens / rate)
    ]
    stage = _stage(loads.adding(setup, batch), label)
    for worker in list(stage.fleet.workers.values())[:serving]:
        worker.adapters.append(loads.ADAPTER)
    return _mean_ttft(stage, label, batch)


def _steady(setup: Setup, label: str) -> Row:
    stage = _stage(setup, label).run()
    return stage.row(stage.summarize(label, stage.outcomes), stage.bounces())


def _flood(setup: Setup, label: str) -> Row:
    start_s, end_s = _AROUND_S, 4 * _AROUND_S
    rate = 2 * setup.workers / setup.profile.prefill_token_s
    tenant = "" if label == "no tenants" else "flood"
    flood = [replace(r, tenant=tenant) for r in loads.unshared(setup, rate, start_s, end_s)]
    stage = _stage(setup if label == "alone" else loads.adding(setup, flood), label)
    stage.watch_from_s, stage.fleet.closes_at_s = start_s, end_s
    summary = stage.summarize(label, stage.run().watched(but=flood))
    return stage.row(summary, summary.ttft_p90_s)


@dataclass(frozen=True)
class Scenario:
    run: Callable[[Setup, str], Row]
    # Taken when no trace is given.
    generator: str
    speed: float
    # The requests that the figures are of, and what a row's score is.
    watched: str
    score: str
    target: str
    # Of the first two rows.
    met: Callable[[Row, Row], bool]
    labels: Sequence[str] = (ON, OFF)


def _taking_out(restart: bool) -> Scenario:
    return Scenario(
        partial(_take_out, restart=restart),
        "agents",
        0.7,
        "requests from the first drain until a minute after the last change",
        "Hit share kept",
        "no request fails, and at least 0.9 of the earlier hit share is kept",
        lambda on, _: not on.summary.failed and on.score >= 0.9,
    )


def _halving_p99(run: Callable[[Setup, str], Row], watched: str) -> Scenario:
    target = "p99 TTFT is at most half of what it is with rebalancing off"
    return Scenario(
        run, "chat", 0.2, watched, "", target, lambda on, off: on.score <= off.score / 2
    )


SCENARIOS = {
    "leases": Scenario(
        _leases,
        "no-reuse",
        0.4,
        "returns to leased documents",
        "Returns that hit",
        "at least 0.99 of returns hit, for at most 3% of engine time",
        lambda on, _: on.score >= 0.99 and on.errand_share <= 0.03,
    ),
    "marked": Scenario(
        _marked,
        "agents",
        1.0,
        "all requests",
        "",
        "mean TTFT is no worse than with rebalancing off, allowing 5% for chance",
        lambda on, off: on.score <= 1.05 * off.score,
    ),
    "drain": _taking_out(restart=False),
    "restart": _taking_out(restart=True),
    "hot-prefix": _halving_p99(
        _hot_prefix, "the application's requests in the minute of the release"
    ),
    "join": _halving_p99(_join, "the applications' requests in the worker's first 30 s"),
    "eviction": Scenario(
        _eviction,
        "agents",
        0.25,
        "all requests but the batch jobs'",
        "",
        "mean TTFT is lower than with rebalancing off",
        lambda on, off: on.score < off.score,
    ),
    "steady": Scenario(
        _steady,
        "agents",
        1.0,
        "all requests",
        "Prefixes bounced",
        "no prefix bounces between workers",
        lambda on, _: not on.score,
    ),
    "flood": Scenario(
        _flood,
        "chat",
        0.15,
        "the light tenant's requests in the three minutes of the flood",
        "",
        "the flood raises the light tenant's p90 TTFT by less than 2x",
        lambda flooded, alone: flooded.score < 2 * alone.score,
        ("flooded", "alone", "no tenants"),
    ),
}
