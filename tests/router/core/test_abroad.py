from dataclasses import replace
from random import Random

import pytest

from tests.router.core.harness import BLOCK, Bench, job
from warmroute.router.core.abroad import SUMMARY_S, RegionScheduler
from warmroute.router.core.abroad.landmarks import marked_blocks
from warmroute.router.core.job import Errand, Forward, Placement, Refusal
from warmroute.router.core.residency import StreamGap

FAR = frozenset({"far"})


class Pair:
    """A region that hears of another."""

    def __init__(self, home_workers=2, far_workers=2, round_trip_s=0.1, bytes_per_s=1e7):
        self.home, self.far = region(home_workers), region(far_workers)
        self.stream = self.far.scheduler.summaries()
        self.home.scheduler.measure_region("far", round_trip_s, bytes_per_s)
        self.tell()

    def tell(self):
        self.home.now_s = self.far.now_s = self.home.now_s + SUMMARY_S
        self.home.scheduler.observe_region("far", self.stream.next(self.far.now_s), self.home.now_s)
        return self.home.poll()

    def hold_far(self, one):
        self.far.beat("w0", one.digests[BLOCK])
        self.tell()

    def saturate_home(self):
        for number in range(6):
            self.home.submit(job((f"load {number}", 30_000)))


def region(workers):
    bench = Bench(0)
    bench.scheduler = RegionScheduler()
    for number in range(workers):
        bench.join(f"w{number}")
    return bench


def kinds(decisions):
    return [type(decision) for decision in decisions]


def test_a_cold_prompt_stays_in_a_calm_home():
    assert kinds(Pair().home.submit(job(("a", 20_000), regions=FAR))) == [Placement]


def test_a_turn_follows_its_cache():
    pair = Pair()
    pair.hold_far(job(("a", 20_000)))
    [forward] = pair.home.submit(job(("a", 20_000), ("b", 300), regions=FAR))
    assert forward.region == "far"
    assert 18_000 < forward.predicted_cached_tokens <= 20_000


@pytest.mark.parametrize("network", [{"round_trip_s": 5.0}, {"bytes_per_s": 1e3}])
def test_a_hit_is_not_worth_a_slow_trip_or_upload(network):
    pair = Pair(**network)
    pair.hold_far(job(("a", 20_000)))
    turn = job(("a", 20_000), regions=FAR, body_bytes=80_000)
    assert kinds(pair.home.submit(turn)) == [Placement]


def test_a_job_never_goes_to_a_region_that_is_closed_to_it():
    pair = Pair()
    pair.hold_far(job(("a", 20_000)))
    pair.saturate_home()
    decisions = pair.home.submit(job(("a", 20_000), regions=frozenset({"other"})))
    for name in ("w0", "w1"):
        pair.home.scheduler.lose(name, pair.home.now_s)
    assert set(kinds(decisions + pair.tell())) == {Refusal}


def test_a_saturated_home_spills_over_but_does_not_flood_the_other_region():
    pair = Pair()
    pair.saturate_home()
    jobs = [job((f"new {number}", 30_000), regions=FAR) for number in range(40)]
    assert 2 <= kinds(pair.home.submit(*jobs)).count(Forward) <= 30


def test_a_waiting_job_leaves_when_the_other_region_comes_free():
    pair = Pair(far_workers=0)
    pair.saturate_home()
    waiting = job(("a", 40_000), regions=FAR)
    assert not pair.home.submit(waiting)
    pair.far.join("w0")
    assert Forward(waiting, "far", 0) in pair.tell()
    assert pair.home.scheduler.queued == 4


def test_siblings_follow_a_forwarded_prompt_before_any_summary_shows_it():
    pair = Pair(home_workers=0)
    pair.home.submit(job(("a", 20_000), regions=FAR))
    pair.home.join("w0")
    [forward] = pair.home.submit(job(("a", 20_000), ("b", 100), regions=FAR))
    assert forward.predicted_cached_tokens == 20_000


@pytest.mark.parametrize("unfit", [{"adapter": "sql"}, {"prompt_tokens": 1 << 21}])
def test_a_region_is_sent_only_what_it_can_serve(unfit):
    pair = Pair(home_workers=0)
    fit = job(("a", 100), regions=FAR)
    assert kinds(pair.home.submit(fit, replace(fit, **unfit))) == [Forward, Refusal]


def test_a_silent_region_gets_nothing_until_it_is_heard_again():
    pair = Pair(home_workers=0)
    pair.home.poll(after_s=2)
    assert kinds(pair.home.submit(job(("a", 100), regions=FAR))) == [Refusal]
    pair.tell()
    assert kinds(pair.home.submit(job(("a", 100), regions=FAR))) == [Forward]


def test_a_gap_loses_the_region_until_a_snapshot():
    pair, held = Pair(), job(("a", 20_000))
    pair.hold_far(held)
    pair.stream.next(0)
    with pytest.raises(StreamGap):
        pair.tell()
    assert pair.home.scheduler.cached_abroad(held) == 0
    pair.stream = pair.far.scheduler.summaries()
    pair.tell()
    assert pair.home.scheduler.cached_abroad(held) > 18_000


def turns_until_a_move(pair, count):
    for turn in range(count):
        one = job(("a", 20_000), *[("b", 160)] * turn, regions=FAR, content="text")
        pair.hold_far(one)
        decisions = pair.home.submit(one) + pair.home.finish(one)
        if Errand in kinds(decisions):
            return turn + 1
    return None


def test_a_prefix_moves_once_its_turns_keep_entering_here():
    assert 3 <= turns_until_a_move(Pair(), 20) < 20


def test_a_prefix_does_not_move_to_a_home_that_is_busier():
    pair = Pair()
    pair.saturate_home()
    assert turns_until_a_move(pair, 20) is None
    assert not any(pair.home.scheduler._errands.pending())


@pytest.mark.parametrize("seed", range(10))
def test_a_reader_sees_what_the_workers_hold_to_within_a_landmark(seed):
    random, pair = Random(seed), Pair()
    prompts = [job(("shared", 1600), (f"own {n}", 8000)) for n in range(3)]
    held = {(name, one): 0 for name in ("w0", "w1") for one in prompts}
    for _ in range(40):
        name, one = random.choice(list(held))
        digests = one.digests[BLOCK]
        blocks = held[name, one] = random.randint(100, len(digests))
        pair.far.beat(name, digests[:blocks], digests[blocks:])
        if random.random() < 0.5:
            continue
        pair.tell()
        most = max(held["w0", one], held["w1", one])
        marks = [n + 1 for n, digest in enumerate(digests[:most]) if digest % 16 == 0]
        seen = marked_blocks(digests, BLOCK, pair.home.scheduler.regions["far"].landmarks)
        assert seen == max(marks)
    for name in ("w0", "w1"):
        pair.far.scheduler.lose(name, pair.far.now_s)
    pair.tell()
    assert not pair.home.scheduler.regions["far"].landmarks
