"""How routers have been reported to pile work up, or to scatter it."""

from dataclasses import replace
from random import Random

import pytest

from tests.router.core.harness import BLOCK, Bench, job
from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.results import floor, summarize
from warmroute.benchmarks.virtual import simulate
from warmroute.benchmarks.workload import Request, Workload
from warmroute.workers.engine.profile import Profile


def run(workload, policy="warmroute", workers=4, speed=1.0, profile=Profile()):  # noqa: B008
    outcomes = simulate(workload, policy, workers=workers, speed=speed, profile=profile)
    return summarize(policy, speed, outcomes, profile)


@pytest.mark.parametrize("policy", ["warmroute", "no-rebalancing"])
def test_one_hot_system_prompt_spreads_under_load(policy):
    workload = generate("hot-prompt", workers=4)
    summary = run(replace(workload, requests=workload.requests[:1000]), policy)
    assert len(summary.workers) == 4
    assert max(worker.requests for worker in summary.workers) < 400
    assert summary.hit_share > 0.9


def test_conversations_that_share_a_system_prompt_are_told_apart():
    bench, system = Bench(), ("system", 8192)
    for number in range(4):
        bench.beat(f"w{number}", job(system, (number, 1024)).digests[BLOCK])
    for number in (2, 0, 3, 1):
        [placement] = bench.submit(job(system, (number, 1024), ("turn", 64), home=1))
        assert (placement.worker, placement.predicted_cached_tokens) == (f"w{number}", 9216)


def test_a_burst_spreads_although_metrics_are_frozen():
    bench, burst = Bench(), [job((number, 1024), home=1) for number in range(40)]
    for one in burst:
        bench.submit(one)
        bench.first_token(one)
    assert sorted(bench.spread(burst).values()) == [10, 10, 10, 10]


def test_siblings_sent_before_any_event_stay_together():
    bench = Bench()
    siblings = [job(("document", 8192), (number, 64)) for number in range(8)]
    bench.submit(*siblings)
    bench.first_token(siblings[0])
    assert list(bench.spread(siblings).values()) == [8]


def test_a_reply_that_overtakes_its_heartbeat_still_counts_until_it_is_plainly_not_stored():
    bench, first = Bench(workers=1), job(("document", 4096))
    bench.submit(first)
    bench.finish(first, 0, 1)
    second = job(("document", 4096))
    assert bench.submit(second)[0].predicted_cached_tokens == 4096
    bench.finish(second, 0, 1)
    bench.now_s += 5
    assert bench.submit(job(("document", 4096)))[0].predicted_cached_tokens == 0


def test_a_new_worker_is_not_flooded():
    bench, backlog = Bench(workers=2), [job((number, 4096)) for number in range(30)]
    assert len(bench.submit(*backlog)) == 2
    assert [decision.worker for decision in bench.join("new")] == ["new"]


def test_hits_survive_saturation():
    """Agents whose contexts outgrow the fleet evict each other in a cycle, unless some wait."""
    workload = generate("agents", workers=2)
    ours, unguarded = (run(workload, p, workers=2, speed=2.5) for p in ("warmroute", "no-guard"))
    best = summarize("floor", 0, floor(workload, Profile()), Profile())
    assert ours.hit_share > 0.75 * best.hit_share
    assert ours.hit_share > unguarded.hit_share + 0.05


@pytest.mark.parametrize("slowness", [0.1, 1, 30])
def test_the_same_defaults_suit_any_clock(slowness):
    """Idle time and prefill shrink or grow together, so TTFT should too."""
    random, base = Random(0), Profile()
    times = ("step_s", "decode_context_s", "prefill_token_s", "attention_s")
    profile = replace(base, **{name: slowness * getattr(base, name) for name in times})
    requests = [
        Request(8192, 50, [document * 100 + block for block in range(32)], index * 0.1 * slowness)
        for index, document in enumerate(random.choices(range(100), k=600))
    ]
    summary = run(Workload("documents", 256, requests), profile=profile)
    assert summary.hit_share > 0.78
    assert summary.ttft_mean_s < 0.2 * slowness


def test_a_template_opening_does_not_draw_every_conversation_to_one_worker():
    bench, chats = Bench(), [job(("template", 32), (number, 160)) for number in range(40)]
    for chat in chats:
        [placement] = bench.submit(chat)
        bench.beat(placement.worker, chat.digests[BLOCK])
        bench.finish(chat)
    assert len(bench.spread(chats)) == 4
    assert max(bench.spread(chats).values()) < 20


def test_a_burst_of_replies_on_one_cached_prompt_spreads():
    bench, burst = Bench(), [job(("system", 3008), (number, 16)) for number in range(64)]
    bench.beat("w0", job(("system", 3008)).digests[BLOCK])
    for one in burst:
        bench.submit(one)
        bench.first_token(one)
    assert len(bench.spread(burst)) == 4
    assert max(bench.spread(burst).values()) <= 20
