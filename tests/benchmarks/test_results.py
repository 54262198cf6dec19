import pytest

from warmroute.benchmarks.results import Outcome, Slo, floor, summarize
from warmroute.benchmarks.workload import Request, Workload
from warmroute.workers.engine.profile import Profile

# A cold prefill takes a second for each thousand tokens.
PROFILE = Profile(step_s=0, prefill_token_s=1e-3, attention_s=0)


def served(tokens, ttft_s, tpot_s=None, cached_tokens=0, worker=None):
    return Outcome(Request(tokens, 5, []), 0, worker, cached_tokens, ttft_s, tpot_s, failed=False)


@pytest.mark.parametrize(
    ("outcome", "met"),
    [
        (served(100, 1.0, 0.1), True),
        (served(100, 1.01), False),
        (served(100, 0.5, 0.101), False),
        (served(3000, 6.0, cached_tokens=2000), True),
        (served(3000, 6.01), False),
        (Outcome.failure(Request(100, 5, []), 0, timeout_s=0.5), False),
    ],
)
def test_slo(outcome, met):
    assert Slo().met(outcome, PROFILE) is met


def test_failures_count_at_their_timeout():
    outcomes = [
        served(100, 0.2, 0.02, cached_tokens=80, worker="w10"),
        served(100, 0.4, 0.04, cached_tokens=20, worker="w2"),
        served(100, 1.4, worker="w2"),
        Outcome.failure(Request(100, 5, []), 0, timeout_s=10),
    ]
    summary = summarize("p", 1, outcomes, PROFILE)
    assert (summary.failed, summary.in_slo, summary.hit_share) == (1, 0.5, 0.25)
    assert (summary.ttft_mean_s, summary.ttft_p50_s) == pytest.approx((3, 0.9))
    assert summary.tpot_mean_s == pytest.approx(0.03)
    by_worker = [(w.worker, w.requests, w.prefill_tokens, w.hit_share) for w in summary.workers]
    assert by_worker == [("w2", 2, 180, 0.1), ("w10", 1, 20, 0.8)]


def test_the_floor_hits_only_full_blocks_and_never_the_last_token():
    requests = [Request(25, 1, [1, 2, 3]), Request(35, 1, [1, 2, 3, 4]), Request(20, 1, [1, 2])]
    outcomes = floor(Workload("w", 10, requests), PROFILE)
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 20, 10]
    assert [outcome.ttft_s for outcome in outcomes] == pytest.approx([0.025, 0.015, 0.01])
