from random import Random

import pytest

from tests.router.core.upkeep_rig import CACHE, TOKEN_S, Engine, Rig
from warmroute.router.core.job import Mark

HOT = ("hot", 20_480)
TEXTS = [(number, 8192) for number in range(10)]


def drain_into(target, source=None, **upkeep):
    rig = Rig(source or Engine("old"), **upkeep)
    for text in TEXTS:
        rig.ask(text)
    rig.start(target)
    rig.scheduler.drain("old", rig.now_s)
    return rig, rig.scheduler.workers["old"]


@pytest.mark.parametrize("block_size", [64, 256])
def test_a_drain_hands_over_the_newest_first(block_size):
    rig, old = drain_into(Engine("new", block_size))
    rig.poll()
    assert not old.drained
    rig.wait(30)
    assert old.drained
    assert all("new" in rig.holders(text) for text in TEXTS)
    assert list(dict.fromkeys(errand.job.content[0] for _, errand in rig.errands)) == TEXTS[::-1]
    assert rig.ask(TEXTS[0]).worker == "new"


@pytest.mark.parametrize(
    ("target", "upkeep"),
    [
        ({"blind": True}, {}),
        ({"stores": False}, {}),
        ({"fails_errands": True}, {}),
        ({}, {"enabled": False}),
        ({}, {"time_share": 0}),
    ],
)
def test_a_drain_ends_though_nothing_can_be_handed_over(target, upkeep):
    rig, old = drain_into(Engine("new", **target), **upkeep)
    rig.poll()
    rig.wait(60)
    assert old.drained
    assert len(rig.errands) <= 2 * len(TEXTS)
    assert all(rig.holders(text) == ["old"] for text in TEXTS)


def test_a_failed_errand_is_followed_by_a_pause():
    rig, _ = drain_into(Engine("new", fails_errands=True))
    rig.poll()
    rig.wait(0.9)
    assert len(rig.errands) == 1


def test_the_only_worker_can_drain_and_resume():
    rig = Rig(Engine("a"))
    rig.ask(HOT, marks=[20_480])
    rig.scheduler.drain("a", rig.now_s)
    rig.poll()
    assert rig.scheduler.workers["a"].drained
    rig.scheduler.resume("a", rig.now_s)
    assert rig.ask(HOT).predicted_cached_tokens == 20_480
    assert (len(rig.leases), rig.errands) == (1, [])


def test_a_drain_moves_a_lease_and_computes_it_once():
    rig = Rig(*map(Engine, "abcd"))
    old = rig.ask(HOT, marks=[20_480]).worker
    rig.scheduler.drain(old, rig.now_s)
    rig.poll()
    rig.wait(10)
    (lease,) = rig.leases
    assert set(rig.holders(HOT)) == {old, lease.worker} != {old}


def test_errands_keep_to_the_rate_cap_however_often_a_worker_restarts():
    def spent_s(time_share):
        rig = Rig(Engine("a"), time_share=time_share)
        rig.ask(("long", 49_152), marks=[Mark(49_152, 3600)])
        for _ in range(30):
            rig.start(rig.engines["a"])
            rig.wait(100)
        return rig.errand_s

    # An idle worker may take five times its share, and starts with a burst in hand.
    allowed_s = 5 * (0.001 * 3000 + 0.4 * CACHE * TOKEN_S)
    assert 0 < spent_s(0.001) < allowed_s < spent_s(0.1)


def test_errands_wait_for_users():
    rig, _ = drain_into(Engine("new", adapters=["only here"]))
    users = [rig.send((-number, 2048), adapter="only here") for number in range(1, 20)]
    rig.wait(30)
    assert max(rig.placements[job][0] for job in users) <= rig.errands[0][0]


def test_a_user_waits_for_one_step_of_an_errand_at_most():
    rig = Rig(Engine("a"))
    rig.ask(("long", 49_152), marks=[49_152])
    rig.start(Engine("a", epoch=1))
    rig.wait(0.15)
    arrived_s, job = rig.now_s, rig.send(("user", 4096))
    rig.wait(10)
    assert 0 < rig.placements[job][0] - arrived_s <= 8192 * TOKEN_S
    assert rig.holders(("long", 49_152)) == ["a"]


def test_an_errand_does_not_evict_a_lease():
    rig = Rig(Engine("new"), Engine("old", adapters=["old"]))
    kept = rig.ask(HOT, marks=[20_480], avoid=frozenset(["old"]))
    rig.churn(CACHE * 3 // 5, avoid=frozenset(["old"]))
    rig.wait(100)
    rig.lose(rig.engines["new"])
    for text in TEXTS[:5]:
        rig.ask(text)
    rig.reconnect(rig.engines["new"])
    rig.scheduler.drain("old", rig.now_s)
    rig.poll()
    rig.wait(30)
    assert (kept.worker, set(rig.reasons())) == ("new", {"drain", "touch"})
    assert rig.holders(HOT) == ["new"]


@pytest.mark.parametrize(
    ("source_s", "target_s", "copies"),
    [
        (TOKEN_S / 10, TOKEN_S / 10, [10]),
        (TOKEN_S * 3, TOKEN_S * 3, [1, 2]),
        (None, TOKEN_S / 10, [0]),
    ],
)
def test_blocks_are_copied_only_where_that_proves_cheaper(source_s, target_s, copies):
    rig, _ = drain_into(Engine("new", copy_s=target_s), Engine("old", copy_s=source_s))
    rig.poll()
    rig.wait(30)
    assert [errand.source for _, errand in rig.errands].count("old") in copies
    assert all("new" in rig.holders(text) for text in TEXTS)


def test_a_new_worker_is_given_what_is_hot_now():
    rig = Rig(Engine("a"))
    for prefix, pause_s in ((("stale", 8192), 1000), (HOT, 0)):
        for number in range(5):
            rig.ask(prefix, (number, 128))
        rig.wait(pause_s)
    rig.start(Engine("b"))
    assert rig.scheduler.workers["b"].warming
    rig.wait(5)
    assert not rig.scheduler.workers["b"].warming
    assert (rig.holders(HOT), rig.holders(("stale", 8192))) == (["a", "b"], ["a"])


@pytest.mark.parametrize(("pause_s", "holders"), [(0.02, 2), (5, 1)])
def test_a_prefix_is_copied_only_if_its_demand_exceeds_a_worker(pause_s, holders):
    rig = Rig(Engine("a"), Engine("b"))
    rig.ask(HOT)
    for number in range(100):
        rig.send(HOT, (number, 768))
        rig.wait(pause_s)
    rig.wait(10)
    assert len(rig.holders(HOT)) == holders
    assert ("replicate" in rig.reasons()) == (holders == 2)


def hits_after_a_batch(room, **upkeep):
    """Conversations pause on a worker that a batch job then flushes. Returns their late hits."""
    rig, random = (
        Rig(Engine("a", 256, adapters=["batch"]), Engine("b", 256, adapters=["b"]), **upkeep),
        Random(0),
    )
    hits = []
    for round_ in range(12):
        talks = [[((round_, number), 4096), ("more", 4096)] for number in range(3)]
        for talk in talks:
            for turns in (1, 2):
                # As if "b" had been busy just then.
                rig.lose(rig.engines["b"])
                rig.ask(*talk[:turns], home=talk[0])
                rig.reconnect(rig.engines["b"])
        rig.wait(10)
        if not room:
            rig.churn(CACHE, adapter="b")
        rig.churn(CACHE, adapter="batch")
        rig.wait(random.uniform(5, 10))
        placed = [rig.ask(*talk, ("again", 256), home=talk[0]) for talk in talks]
        hits += [rig.cached_tokens[each.job] == 8192 for each in placed]
        rig.wait(60)
    return hits[-12:], rig.reasons()


def test_evicted_prefixes_that_tend_to_return_move_to_a_worker_with_room():
    assert hits_after_a_batch(room=True)[0] == [True] * 12
    assert hits_after_a_batch(room=True, enabled=False)[0] == [False] * 12


def test_nothing_moves_between_workers_that_are_equally_full():
    assert hits_after_a_batch(room=False)[1] == []
