import pytest

from tests.router.core.harness import BLOCK, Bench, job
from warmroute.protos.heartbeat_pb2 import BLIND, CPU, DISK, Heartbeat
from warmroute.router.core.job import Placement, QueueLimits, Recall, Refusal, Share
from warmroute.router.core.residency import StreamGap


def blocks(one):
    return one.digests[BLOCK]


def test_a_prompt_goes_to_the_worker_that_holds_most_of_it():
    bench, asked = Bench(), job(("system", 1024), ("history", 4096), ("turn", 160))
    bench.beat("w1", blocks(asked)[:64])
    bench.beat("w2", blocks(asked)[:320])
    assert bench.submit(asked) == [Placement(asked, "w2", 5120, [])]


def test_an_evicted_tail_is_no_longer_predicted():
    bench, asked = Bench(workers=1), job(("document", 1024))
    bench.beat("w0", blocks(asked))
    bench.beat("w0", removed=blocks(asked)[40:])
    assert bench.submit(asked)[0].predicted_cached_tokens == 640


def test_slower_tiers_are_hits_that_rank_below_the_gpu():
    bench, asked = Bench(), job(("document", 8192))
    for name, tier in (("w1", DISK), ("w2", CPU)):
        bench.beat(name, blocks(asked), tier=tier)
    assert bench.submit(asked) == [Placement(asked, "w2", 8192, [])]
    bench.finish(asked)
    bench.beat("w3", blocks(asked))
    assert bench.submit(job(("document", 8192)))[0].worker == "w3"


def test_routers_that_have_not_talked_agree_on_a_cold_prefix():
    one, other = Bench(workers=0), Bench(workers=0)
    for number in range(8):
        one.join(f"w{number}")
        other.join(f"w{7 - number}")
    homes = []
    for key in range(200):
        for bench in (one, other):
            asked = job((key, 512))
            homes.append(bench.submit(asked)[0].worker)
            bench.finish(asked)
    assert homes[::2] == homes[1::2]
    assert len(set(homes)) == 8


def test_without_events_a_conversation_stays_at_its_home_and_load_is_bounded():
    bench = Bench(knowledge=BLIND)
    turns = [job(("history", 1024 * turn), home=7) for turn in range(1, 6)]
    for turn in turns:
        assert bench.submit(turn)[0].predicted_cached_tokens == 0
        bench.finish(turn)
    assert len(bench.spread(turns)) == 1
    crowd = [job(("history", 1024), (number, 16), home=7) for number in range(40)]
    for one in crowd:
        bench.submit(one)
        bench.first_token(one)
    assert max(bench.spread(crowd).values()) <= 15


def test_the_shortest_waiting_job_goes_first_unless_another_has_priority():
    bench, running = Bench(workers=1), job(("running", 4096))
    long, short, urgent = job(("l", 8192)), job(("s", 2048)), job(("u", 16384), priority=-1)
    bench.submit(running)
    assert bench.submit(long, short, urgent) == []
    order = []
    for _ in range(3):
        [placement] = bench.first_token(running)
        order.append(running := placement.job)
    assert order == [urgent, short, long]


def test_small_jobs_share_a_step():
    bench = Bench(workers=1)
    assert len(bench.submit(*(job((number, 96)) for number in range(5)))) == 5


def test_a_job_waits_for_memory_in_the_router_and_shared_blocks_count_once():
    bench, first = Bench(workers=1, capacity_tokens=16_000), job(("document", 10_000))
    bench.submit(first)
    bench.beat("w0", blocks(first))
    bench.first_token(first)
    stranger, sibling = job(("other", 10_000)), job(("document", 10_000), ("question", 64))
    assert [decision.job for decision in bench.submit(stranger, sibling)] == [sibling]
    assert bench.finish(first) == []
    assert [decision.job for decision in bench.finish(sibling)] == [stranger]


def start_long_prefill(**options):
    bench, long = Bench(workers=1, **options), job(("long", 96_000))
    bench.submit(long)
    bench.now_s += 0.3
    bench.beat("w0", blocks(long)[:512])
    return bench, long


def test_a_short_job_passes_a_long_prefill_which_is_not_credited_with_its_own_work():
    bench, long = start_long_prefill()
    short = job(("short", 512))
    assert bench.submit(short) == [Recall(long), Placement(short, "w0", 0, [])]
    assert bench.first_token(short) == [Placement(long, "w0", 0, [], most_cached_tokens=0)]


def test_a_recalled_job_s_wait_is_bounded():
    bench, long = start_long_prefill(capacity_tokens=110_000, limits=QueueLimits(max_wait_s=15))
    assert Recall(long) in bench.submit(short := job(("short", 512)))
    urgent = job(("urgent", 32_000), priority=-1)
    bench.submit(urgent, job(("later", 96_000)))
    assert [decision.job for decision in bench.first_token(short)] == [urgent]
    assert bench.first_token(urgent) == []
    assert bench.scheduler.wake_at_s == 115
    [refusal] = bench.poll(14.8)
    assert (refusal.job, refusal.status) == (long, 429)


def test_a_job_with_little_of_its_wait_left_is_not_recalled():
    bench, _ = start_long_prefill(limits=QueueLimits(max_wait_s=0.5))
    assert bench.submit(job(("short", 512))) == []


@pytest.mark.parametrize("ending", ["recalled", "aborted"])
def test_what_an_unfinished_prefill_has_not_evicted_is_still_known(ending):
    bench = Bench(workers=1, capacity_tokens=128_000)
    view, long = bench.scheduler.workers["w0"], job(("long", 96_000))
    for old in [job((number, 12_000)) for number in range(9)]:
        bench.submit(old)
        bench.beat("w0", blocks(old)[:512])
        bench.beat("w0", blocks(old)[512:])
        bench.first_token(old)
        bench.finish(old)
        bench.now_s += 1
    bench.submit(long)
    bench.beat("w0", blocks(long)[:512])
    assert view.idle.blocks < 2000
    if ending == "recalled":
        assert Recall(long) in bench.submit(job(("short", 512)))
    else:
        bench.finish(long)
    assert [span.end - span.start for span in view.idle][:9] == [750] * 9


def test_offers_tell_what_a_job_weighed():
    bench, asked = Bench(workers=12), job(("document", 4096))
    bench.beat("w3", blocks(asked)[:200])
    bench.submit(asked)
    (name, cached_tokens, wait_s, running_s, room_s), *others = bench.scheduler.offers(asked)
    assert (name, cached_tokens, wait_s, room_s, len(others)) == ("w3", 3200, 0, 0, 7)
    assert all(other[3] > running_s for other in others)


def test_a_lower_priority_does_not_recall_within_its_tenant():
    bench, long = start_long_prefill()
    assert bench.submit(job(("short", 512), priority=1)) == []
    assert Recall(long) in bench.submit(job(("other", 512), priority=1, share=Share("other")))


def test_stored_blocks_end_a_prefill_that_does_not_stream():
    bench, quiet, following = Bench(workers=1), job(("q", 4096), streams=False), job(("f", 4096))
    assert len(bench.submit(quiet, following)) == 1
    assert [decision.job for decision in bench.beat("w0", blocks(quiet))] == [following]


def test_a_stuck_prefill_does_not_close_its_worker_for_good():
    bench, following = Bench(workers=1), job(("following", 4096))
    bench.submit(job(("decoding", 16)), job(("stuck", 512)), following)
    while following not in bench.where:
        bench.poll(bench.scheduler.wake_at_s - bench.now_s)
    assert bench.now_s < 105


def test_a_wait_is_bounded():
    bench = Bench(workers=1, capacity_tokens=8192, limits=QueueLimits(max_wait_s=5))
    first, second = job(("first", 6000)), job(("second", 6000))
    bench.submit(first, second)
    assert bench.first_token(first) == []
    assert bench.scheduler.wake_at_s == 105
    [refusal] = bench.poll(5)
    assert (refusal.job, refusal.status, bench.scheduler.queued) == (second, 429, 0)


def test_a_full_queue_refuses_the_tenant_that_fills_it():
    bench = Bench(workers=1, limits=QueueLimits(max_bytes=1000))
    flood = [job((number, 4096), body_bytes=300, share=Share("flood")) for number in range(4)]
    assert len(bench.submit(*flood)) == 1
    [refusal] = bench.submit(job(("light", 4096), body_bytes=300, share=Share("light")))
    assert (refusal.job, refusal.status) == (flood[-1], 429)


def test_more_work_than_the_wait_allows_is_refused_at_once():
    bench = Bench(workers=1, limits=QueueLimits(max_wait_s=2))
    decisions = bench.submit(*(job((number, 8192)) for number in range(12)))
    refusals = [decision for decision in decisions if isinstance(decision, Refusal)]
    assert len(refusals) == 5
    assert all(refusal.status == 429 and refusal.retry_after_s > 0 for refusal in refusals)


def test_tenants_share_a_busy_worker_by_weight():
    bench, running = Bench(workers=1), job(("running", 4096))
    bench.submit(running)
    for share in (Share("one", weight=1), Share("three", weight=3)):
        bench.submit(*(job((f"{share.tenant}{n}", 4096), share=share) for n in range(40)))
    served = []
    for _ in range(40):
        [placement] = bench.finish(running)
        served.append((running := placement.job).share.tenant)
    assert served.count("one") in (9, 10, 11)


def test_only_workers_that_can_serve_a_job_get_it():
    bench = Bench(workers=0)
    bench.join("small", context_tokens=1000, adapters=["poet"])
    bench.join("large")
    assert bench.submit(job(("a", 512), adapter="poet"))[0].worker == "small"
    assert bench.submit(job(("b", 4096)))[0].worker == "large"
    [refusal] = bench.submit(job(("c", 512), adapter="poet", avoid=frozenset({"small"})))
    assert refusal.status == 503


def test_a_suspect_worker_is_passed_over_for_a_while():
    bench = Bench(workers=2)
    bench.beat("w0", blocks(job(("document", 4096))))
    bench.scheduler.suspect("w0", bench.now_s)
    early = job(("document", 4096))
    assert bench.submit(early)[0].worker == "w1"
    bench.finish(early)
    bench.now_s += 3
    assert bench.submit(job(("document", 4096)))[0].worker == "w0"


def test_a_gap_loses_the_worker_and_its_waiting_jobs_go_elsewhere():
    bench, document = Bench(workers=2), ("document", 32_768)
    bench.beat("w0", blocks(job(document)))
    first, second = job(document, ("a", 2048)), job(document, ("b", 2048))
    assert len(bench.submit(first, second)) == 1
    with pytest.raises(StreamGap):
        bench.scheduler.observe("w0", Heartbeat(sequence=99, serving=True), bench.now_s)
    assert bench.poll() == [Placement(second, "w1", 0, [])]


@pytest.mark.parametrize(("age_s", "avoided"), [(0.0, True), (10.0, False)])
def test_other_clients_load_counts_and_ages_from_when_it_was_read(age_s, avoided):
    bench = Bench(workers=2)
    home = bench.submit(probe := job(("prompt", 512)))[0].worker
    bench.finish(probe)
    bench.now_s += 20
    for _ in range(3):
        bench.now_s += 1
        bench.beat(home, running=30, age_s=age_s)
    assert (bench.submit(job(("prompt", 512)))[0].worker != home) == avoided
