"""A fleet too large for a job to weigh every worker."""

from dataclasses import replace

from tests.router.core.harness import BLOCK, Bench, job
from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.results import summarize
from warmroute.benchmarks.virtual import simulate
from warmroute.protos.heartbeat_pb2 import CPU
from warmroute.router.core import scheduler
from warmroute.router.core.job import Placement, Recall, Refusal
from warmroute.router.core.view import WorkerView
from warmroute.workers.engine.profile import Profile

WORKERS = 100


def settle(bench):
    """The decisions of every poll that is due at once."""
    decisions = bench.poll()
    while (wake_at_s := bench.scheduler.wake_at_s) is not None and wake_at_s <= bench.now_s:
        decisions += bench.poll()
    return decisions


def test_the_holder_of_the_longest_prefix_is_found_in_any_tier_and_the_hit_is_exact():
    bench = Bench(WORKERS)
    asked, offloaded = job(("system", 4096), ("history", 4099)), job(("document", 8192))
    for number in range(WORKERS):
        bench.beat(f"w{number}", asked.digests[BLOCK][: 411 if number == 7 else 256])
    bench.beat("w90", offloaded.digests[BLOCK])
    bench.beat("w90", offloaded.digests[BLOCK], tier=CPU)
    bench.beat("w90", removed=offloaded.digests[BLOCK])
    assert bench.submit(asked, offloaded) == [
        Placement(asked, "w7", 411 * BLOCK, []),
        Placement(offloaded, "w90", 8192, []),
    ]


def test_siblings_sent_before_any_event_stay_together_and_leave_nothing_if_aborted():
    bench = Bench(WORKERS)
    siblings = [job(("document", 8192), (number, 64)) for number in range(8)]
    bench.submit(*siblings)
    bench.first_token(siblings[0])
    settle(bench)
    assert list(bench.spread(siblings).values()) == [8]
    for one in siblings:
        bench.finish(one)
    bench.now_s += 2
    bench.beat(bench.where[siblings[0]])
    assert not bench.scheduler._board.holders


def test_a_burst_reaches_every_worker_and_the_next_free_one_takes_the_next_job():
    bench, burst = Bench(WORKERS), [job((number, 2048), home=1) for number in range(WORKERS + 1)]
    for one in burst:
        bench.scheduler.submit(one, bench.now_s)
    assert len(settle(bench)) == len(bench.spread(burst)) == WORKERS
    assert bench.first_token(burst[50]) == [Placement(burst[-1], bench.where[burst[50]], 0, [])]


def test_jobs_that_wait_for_a_busy_worker_hold_up_nobody():
    bench = Bench(WORKERS)
    bench.join("poet", adapters=["poet"])
    poems = [job((number, 2048), adapter="poet") for number in range(50)]
    assert len(bench.submit(*poems)) == 1
    assert len(bench.submit(job(("prose", 8192)))) == 1
    assert bench.first_token(poems[0]) == [Placement(poems[1], "poet", 0, [])]


def test_a_short_job_passes_a_long_prefill():
    bench, longs = Bench(33), [job((number, 32_000)) for number in range(33)]
    bench.submit(*longs)
    bench.now_s += 0.3
    bench.beat(bench.where[longs[5]], longs[5].digests[BLOCK][:512])
    assert bench.submit(job(("short", 512)))[0] == Recall(longs[5])


def test_a_long_queue_is_refused_whole_when_the_last_worker_is_lost():
    bench, jobs = Bench(40), [job((number, 1024)) for number in range(400)]
    bench.submit(*jobs)
    waiting = {one for one in jobs if one not in bench.where}
    for name in bench.scheduler.workers:
        bench.scheduler.lose(name, bench.now_s)
    refusals = settle(bench)
    assert all(isinstance(each, Refusal) for each in refusals)
    assert {each.job for each in refusals} == waiting and len(waiting) > 300


def test_a_worker_that_turns_at_this_very_moment_does_not_turn_again():
    bench, turns = Bench(WORKERS), 0
    bench.submit(job(("long", 8192)))
    board = bench.scheduler._board
    board.refresh(bench.now_s)
    while board.turning.keys:
        board.refresh(now_s := board.turning.least)
        assert board.turning.least > now_s
        turns += 1
    assert turns == 3


def test_a_job_asks_as_few_workers_in_a_fleet_ten_times_the_size(monkeypatch):
    asked, quote = [], WorkerView.quote
    monkeypatch.setattr(WorkerView, "quote", lambda *all: asked.append(all[0]) or quote(*all))
    for workers in (40, 400):
        bench = Bench(workers)
        for name in bench.scheduler.workers:
            bench.beat(name, job(("system", 1024)).digests[BLOCK])
        asked.clear()
        assert bench.submit(job(("system", 1024), ("question", 512)))
        assert len(set(asked)) <= 10


def test_weighing_a_few_workers_is_about_as_good_as_weighing_all(monkeypatch):
    workload, profile, summaries = generate("agents", workers=16), Profile(), []
    workload = replace(workload, requests=workload.requests[:1500])
    for narrow in (16, 0):
        monkeypatch.setattr(scheduler, "_NARROW", narrow)
        outcomes = simulate(workload, "warmroute", workers=16, speed=1, profile=profile)
        summaries.append(summarize("warmroute", 1, outcomes, profile))
    every, few = summaries
    assert few.ttft_mean_s < 1.1 * every.ttft_mean_s
    assert few.hit_share > 0.98 * every.hit_share
