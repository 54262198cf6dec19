"""What happened to each request, and the figures that sum a run up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from warmroute.benchmarks.workload import Request, Workload
from warmroute.workers.engine.profile import Profile


@dataclass(frozen=True, slots=True)
class Outcome:
    request: Request
    arrival_s: float
    # None when the request was never placed, or the endpoint does not say.
    worker: str | None
    cached_tokens: int
    # From arrival, so it includes the router's queue. A failed request holds its timeout here.
    ttft_s: float
    # None when there was no second token.
    tpot_s: float | None
    failed: bool

    @classmethod
    def failure(
        cls, request: Request, arrival_s: float, timeout_s: float, worker: str | None = None
    ) -> "Outcome":
        """A refusal counts at the timeout too, so that shedding load cannot flatter a policy."""
        return cls(request, arrival_s, worker, 0, timeout_s, None, failed=True)


@dataclass(frozen=True, slots=True)
class Slo:
    # A long prompt is allowed twice its unloaded cold prefill instead.
    ttft_s: float = 1.0
    tpot_s: float = 0.1

    def met(self, outcome: Outcome, profile: Profile) -> bool:
        cold_s = profile.prefill_s(0, outcome.request.prompt_tokens)
        return (
            not outcome.failed
            and outcome.ttft_s <= max(self.ttft_s, 2 * cold_s)
            and (outcome.tpot_s or 0.0) <= self.tpot_s
        )


DEFAULT_SLO = Slo()


@dataclass(frozen=True, slots=True)
class WorkerSummary:
    worker: str
    requests: int
    prefill_tokens: int
    hit_share: float
    ttft_mean_s: float


@dataclass(frozen=True, slots=True)
class Summary:
    policy: str
    speed: float
    requests: int
    # Prompt tokens served from cache, as a share of all prompt tokens sent.
    hit_share: float
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    # None when no request produced two tokens.
    tpot_mean_s: float | None
    # A share of the requests.
    in_slo: float
    # A count of requests.
    failed: int
    workers: Sequence[WorkerSummary]


def summarize(
    policy: str, speed: float, outcomes: Sequence[Outcome], profile: Profile, slo: Slo = DEFAULT_SLO
) -> Summary:
    ttfts_s = [outcome.ttft_s for outcome in outcomes]
    tpots_s = [o.tpot_s for o in outcomes if o.tpot_s is not None and not o.failed]
    p50_s, p90_s, p99_s = np.percentile(ttfts_s, [50, 90, 99]).tolist()
    return Summary(
        policy=policy,
        speed=speed,
        requests=len(outcomes),
        hit_share=_hit_share(outcomes),
        ttft_mean_s=fmean(ttfts_s),
        ttft_p50_s=p50_s,
        ttft_p90_s=p90_s,
        ttft_p99_s=p99_s,
        tpot_mean_s=fmean(tpots_s) if tpots_s else None,
        in_slo=fmean(slo.met(outcome, profile) for outcome in outcomes),
        failed=sum(outcome.failed for outcome in outcomes),
        workers=_by_worker(outcomes),
    )


def floor(workload: Workload, profile: Profile) -> list[Outcome]:
    """Each request alone on an idle engine that has kept every earlier prompt."""
    size = workload.block_tokens
    seen: set[int] = set()
    outcomes = []
    for request in workload.requests:
        tokens = request.prompt_tokens
        # An engine always computes the last token.
        cached_tokens = size * len(seen.intersection(request.blocks[: (tokens - 1) // size]))
        seen.update(request.blocks[: tokens // size])
        context_tokens = tokens + request.output_tokens / 2
        step_s = profile.step_s + profile.decode_context_s * context_tokens
        tpot_s = step_s if request.output_tokens > 1 else None
        ttft_s = profile.prefill_s(cached_tokens, tokens)
        outcomes.append(Outcome(request, 0.0, None, cached_tokens, ttft_s, tpot_s, failed=False))
    return outcomes


def _hit_share(outcomes: Sequence[Outcome]) -> float:
    cached_tokens = sum(o.cached_tokens for o in outcomes if not o.failed)
    return cached_tokens / sum(o.request.prompt_tokens for o in outcomes)


def _by_worker(outcomes: Sequence[Outcome]) -> list[WorkerSummary]:
    placed: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.worker is not None:
            placed[outcome.worker].append(outcome)
    return [
        WorkerSummary(
            worker=worker,
            requests=len(own),
            prefill_tokens=sum(
                o.request.prompt_tokens - o.cached_tokens for o in own if not o.failed
            ),
            hit_share=_hit_share(own),
            ttft_mean_s=fmean(o.ttft_s for o in own),
        )
        # Shorter names first, so that worker 2 comes before worker 10.
        for worker, own in sorted(placed.items(), key=lambda item: (len(item[0]), item[0]))
    ]
