import asyncio
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.benchmarks.knee import find_knee


def search(limits):
    """The knee of policies that each pass up to their limit, and how many runs it took."""
    runs = []

    async def run(policy, speed, least_in_slo):
        runs.append((policy, speed))
        in_slo = 1 - 0.1 * speed / limits[policy]
        summary = SimpleNamespace(policy=policy, in_slo=in_slo, ttft_mean_s=1)
        return summary if speed <= limits[policy] else None

    return asyncio.run(find_knee(run, list(limits))), len(runs)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=25))
def test_the_knee_is_the_best_limit_within_a_rung(limits):
    by_policy = {f"p{index}": limit for index, limit in enumerate(limits)}
    knee, _ = search(by_policy)
    assert max(limits) / 1.04 < knee.speed <= by_policy[knee.policy]


def test_most_policies_run_at_most_twice():
    knee, runs = search({f"p{index}": 2 + index / 25 for index in range(25)})
    assert knee.speed == 2.91
    assert runs < 2 * 25 + 15


def test_there_may_be_no_knee():
    assert search({"a": 1e-9, "b": 1e-9})[0] is None
    assert search({"a": 1, "b": 1e9})[0] is None
    assert search({"a": 1e-9, "b": 2})[0].speed == 2
