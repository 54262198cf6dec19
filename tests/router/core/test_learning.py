from random import Random

import pytest

from tests.router.core.harness import Bench, job
from warmroute.router.core.rates import Pace, Rates
from warmroute.router.core.reuse import Reuse
from warmroute.router.core.spans import Span


@pytest.mark.parametrize(
    ("fixed_s", "token_s", "attention_s"),
    [(0.01, 32e-6, 1e-9), (0.05, 2e-3, 4e-7), (0.02, 4e-6, 2e-11)],
)
def test_prefill_time_is_learned_on_any_hardware(fixed_s, token_s, attention_s):
    random, rates, paces = Random(0), Rates(), {1: Pace(), 3: Pace()}

    def true_s(slowness, cached, tokens):
        per_token_s = token_s + attention_s * (cached + tokens) / 2
        return slowness * (fixed_s + (tokens - cached) * per_token_s)

    for _ in range(1500):
        slowness, cached = (
            random.choice([1, 3]),
            int(random.choice([0, 2 ** random.uniform(8, 16)])),
        )
        tokens = cached + int(2 ** random.uniform(3, 16))
        took_s = true_s(slowness, cached, tokens) * random.uniform(0.9, 1.1)
        rates.learn_prefill(paces[slowness], cached, tokens, 0, took_s)
    for slowness, pace in paces.items():
        for cached, tokens in ((0, 50), (0, 4000), (40_000, 42_000), (0, 60_000)):
            predicted_s = (rates.fixed_work + rates.work(cached, tokens)) * pace.token_s
            assert predicted_s == pytest.approx(true_s(slowness, cached, tokens), rel=0.2)


def share_of_w0(slowness):
    """Of the later cold prompts, sent one at a time. `slowness` is w0's, by its count of them."""
    bench, jobs, served = Bench(2, 1 << 24), [job((number, 2048)) for number in range(200)], 0
    for one in jobs:
        bench.submit(one)
        on_w0 = bench.where[one] == "w0"
        bench.now_s += 0.1 * (slowness(served) if on_w0 else 1)
        served += on_w0
        bench.first_token(one)
        bench.now_s += 0.5
        bench.finish(one, 0, 50)
    return bench.spread(jobs[50:])["w0"] / 150


def test_an_idle_fleet_shuns_a_slow_worker_but_not_one_that_began_slowly():
    assert share_of_w0(lambda _: 3) < 0.06
    assert 0.3 < share_of_w0(lambda served: 1 if served else 10) < 0.7
    assert 0.3 < share_of_w0(lambda _: 1.05) < 0.7


def learn_returns(pause_s):
    """Conversations of one block a turn, which start each second and return after `pause_s`."""
    reuse, random = Reuse(), Random(0)
    reuse.resize(2000)
    arrivals = []
    for start_s in range(1500):
        digests = [random.getrandbits(64) for _ in range(3)]
        arrivals.append((start_s, digests[:2]))
        if pause_s:
            arrivals.append((start_s + pause_s, digests))
    for now_s, digests in sorted(arrivals):
        reuse.arrive(digests, now_s)
        use = reuse.release(digests, now_s)
    return lambda idle_s: reuse.hazard(Span(digests, 0, 2, now_s, use=use), now_s + idle_s)


def test_the_time_at_which_prefixes_return_is_learned():
    hazard = learn_returns(pause_s=24)
    assert hazard(4) == hazard(100) == 0
    assert 0.02 < hazard(20) < 0.1


def test_prompts_that_never_return_are_worth_nothing():
    hazard = learn_returns(pause_s=None)
    assert [hazard(idle_s) for idle_s in (0.1, 1, 20, 500)] == [0, 0, 0, 0]
