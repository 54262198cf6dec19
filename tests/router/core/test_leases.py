import gc
from collections import Counter
from random import Random

import pytest

from tests.router.core.upkeep_rig import CACHE, Engine, Rig
from warmroute.router.core.job import Job, Mark, Share

SYSTEM, DOCUMENT = ("system", 4096), ("document", 16_384)


def one_worker(**upkeep):
    rig = Rig(Engine("a"), **upkeep)
    return rig, rig.scheduler.workers["a"]


def lease(rig, name, tokens, mark=None, **fields):
    return rig.ask((name, tokens), marks=[mark or tokens], **fields).leases


def leased(rig):
    return {each.job.content[-1][0] for each in rig.leases}


def test_a_mark_is_cut_to_whole_blocks():
    rig, _ = one_worker()
    assert rig.ask(SYSTEM, marks=[1000, 10**6]).leases == [Mark(960, 300), Mark(4096, 300)]


@pytest.mark.parametrize(("tokens", "enabled"), [(63, True), (60_000, True), (4096, False)])
def test_a_mark_that_cannot_be_kept_is_denied(tokens, enabled):
    rig, _ = one_worker(enabled=enabled)
    assert not lease(rig, "text", tokens)
    assert (len(rig.leases), rig.leases.denied) == (0, 1)


def test_shared_blocks_count_once():
    rig, view = one_worker()
    for name in "xyz":
        rig.ask(SYSTEM, (name, 1024), marks=[4096, 5120])
    assert (len(rig.leases), view.leased_blocks) == (4, (4096 + 3 * 1024) // 64)


def test_a_hit_renews_a_lease_and_silence_ends_it():
    rig, view = one_worker()
    rig.ask(SYSTEM, marks=[4096])
    rig.wait(250)
    rig.ask(SYSTEM, ("question", 100))
    rig.wait(250)
    assert len(rig.leases) == 1
    rig.wait(51)
    assert (len(rig.leases), view.leased_blocks, rig.scheduler.wake_at_s) == (0, 0, None)


def test_a_shorter_mark_does_not_shorten_a_lifetime():
    rig, _ = one_worker()
    lease(rig, "text", 1024, Mark(1024, 3600))
    assert lease(rig, "text", 1024) == [Mark(1024, 3600)]


def test_a_turn_replaces_its_own_conversations_lease_only():
    rig, _ = one_worker()
    rig.ask(SYSTEM, marks=[4096], home="other")
    rig.ask(SYSTEM, (1, 1024), marks=[5120], home="mine")
    rig.ask(SYSTEM, (1, 1024), (2, 1024), marks=[6144], home="mine")
    assert sorted(each.tokens for each in rig.leases) == [4096, 6144]
    assert rig.leases.displaced == 0


def test_a_turn_that_is_denied_keeps_the_lease_that_it_would_replace():
    rig, _ = one_worker()
    lease(rig, "named", 40_960, Mark(40_960, 300, "name"))
    rig.ask(SYSTEM, marks=[4096], home="mine")
    assert not rig.ask(SYSTEM, DOCUMENT, marks=[20_480], home="mine").leases
    assert (leased(rig), rig.leases.displaced) == ({"named", "system"}, 0)


def test_past_the_budget_a_new_lease_takes_only_from_one_that_has_been_idle():
    rig, _ = one_worker()
    lease(rig, "idle", 20_480)
    lease(rig, "used", 20_480)
    assert not lease(rig, "new", 20_480)
    rig.wait(200)
    rig.ask(("used", 20_480))
    assert lease(rig, "new", 20_480)
    assert (leased(rig), rig.leases.denied, rig.leases.displaced) == ({"used", "new"}, 1, 1)


def test_a_named_lease_is_not_renewed_or_displaced_but_can_be_ended():
    rig, view = one_worker()
    lease(rig, "first", 40_960, Mark(40_960, 300, "one"))
    rig.wait(200)
    assert not lease(rig, "second", 40_960, Mark(40_960, 300, "two"))
    rig.ask(("first", 40_960))
    rig.wait(101)
    assert not rig.leases
    assert lease(rig, "second", 40_960, Mark(40_960, 300, "two"))
    rig.scheduler.end_lease("two")
    assert view.leased_blocks == 0


def test_a_tenant_keeps_within_its_budget_at_its_own_expense():
    rig, _ = one_worker()
    small = Share("small", leases=0.2)
    lease(rig, "other", 8192)
    lease(rig, "first", 8192, share=small)
    rig.wait(200)
    assert not lease(rig, "too much", 12_288, share=small)
    assert lease(rig, "second", 8192, share=small)
    assert leased(rig) == {"other", "second"}


def test_a_tenant_does_not_displace_one_that_has_less():
    rig, _ = one_worker()
    lease(rig, "modest", 12_288, share=Share("modest"))
    rig.wait(200)
    assert not lease(rig, "greedy", 40_960, share=Share("greedy"))
    assert leased(rig) == {"modest"}


@pytest.mark.parametrize("blind", [False, True])
def test_touches_keep_a_lease_through_churn_until_it_ends(blind):
    rig = Rig(Engine("a", blind=blind))
    rig.ask(DOCUMENT, marks=[16_384])
    rig.churn(4 * CACHE)
    assert rig.holders(DOCUMENT) == ["a"]
    assert set(rig.reasons()) == {"touch"}
    assert len(rig.errands) <= 6
    rig.wait(300)
    rig.churn(CACHE)
    assert not rig.holders(DOCUMENT)


def test_a_prompt_that_would_evict_a_lease_at_once_waits_for_its_touch():
    rig, _ = one_worker()
    rig.ask(DOCUMENT, marks=[16_384])
    rig.churn(CACHE // 2)
    rig.ask(("long", 60_000))
    assert (rig.holders(DOCUMENT), rig.reasons()) == (["a"], ["touch"])


@pytest.mark.parametrize("block_size", [64, 256])
def test_a_lease_comes_back_after_a_restart(block_size):
    rig, view = one_worker()
    rig.ask(DOCUMENT, marks=[16_384])
    rig.start(Engine("a", block_size, epoch=1))
    rig.wait(5)
    assert (rig.holders(DOCUMENT), view.leased_blocks) == (["a"], 16_384 // block_size)
    errands = len(rig.errands)
    rig.wait(200)
    assert len(rig.errands) == errands


def test_a_lease_leaves_a_lost_worker_but_not_one_that_flaps():
    rig = Rig(Engine("a"), Engine("b", 256))
    home = rig.engines[rig.ask(DOCUMENT, marks=[16_384]).worker]
    for _ in range(20):
        rig.lose(home)
        rig.wait(0.5)
        rig.reconnect(home)
        rig.wait(0.5)
    assert not rig.errands
    rig.lose(home)
    rig.wait(5)
    assert rig.holders(DOCUMENT) == ["a", "b"]
    assert [each.worker for each in rig.leases] != [home.name]


@pytest.mark.parametrize("fault", [{"stores": False}, {"fails_errands": True}])
def test_a_lease_that_will_not_stay_is_tried_ever_more_rarely_and_then_elsewhere(fault):
    rig, _ = one_worker()
    lease(rig, *DOCUMENT, Mark(16_384, 3600))
    rig.start(Engine("a", epoch=1, **fault))
    for _ in range(300):
        rig.ask(("ping", 10))
        rig.wait(2)
    assert 3 <= len(rig.errands) <= 30
    rig.start(Engine("b"))
    for _ in range(310):
        rig.ask(("ping", 10))
        rig.wait(2)
    assert rig.holders(DOCUMENT) == ["b"]


def test_in_a_crowded_fleet_conversations_give_way_and_a_shared_prompt_does_not():
    rig, _ = one_worker()
    rig.ask(SYSTEM, marks=[4096])
    for name in "xyz":
        rig.ask((name, 10_240), marks=[10_240], home=name)
        rig.ask((name, 10_240), (name + "2", 10_240), marks=[20_480], home=name)
    assert rig.leases.denied
    rig.churn(2 * CACHE)
    rig.wait(1)
    assert (leased(rig), rig.leases.displaced) == ({"system"}, 2)
    assert rig.holders(SYSTEM) == ["a"]


@pytest.mark.parametrize("seed", range(8))
def test_budgets_hold_whatever_happens_and_counts_return_to_zero(seed):
    random = Random(seed)
    rig = Rig(Engine("a"), Engine("b", 256), Engine("c", blind=seed % 2 == 0))
    views, shares = rig.scheduler.workers.values(), [Share("x"), Share("y", leases=0.2)]
    talks, named, jobs = {}, set(), []
    for _ in range(250):
        engine, draw = rig.engines[random.choice("bc")], random.random()
        if draw < 0.02:
            rig.start(engine)
        elif draw < 0.04:
            rig.lose(engine)
        elif draw < 0.06:
            rig.scheduler.drain(engine.name, rig.now_s)
        elif draw < 0.12:
            rig.scheduler.resume(engine.name, rig.now_s)
            rig.reconnect(engine)
        else:
            share, talk = random.choice(shares), random.randrange(12)
            parts = talks.get((share, talk)) or [(share.tenant, 2048)]
            parts = [*parts, (random.random(), 256 * random.randint(1, 20))]
            talks[share, talk] = parts if len(parts) < 7 else None
            name = str(len(jobs)) if draw > 0.97 else None
            marks = [Mark(2048, 60), Mark(10**6, 1000 if name else random.choice([5, 60]), name)]
            marks = random.sample(marks, random.randint(0, 2))
            jobs.append(rig.send(*parts, marks=marks, share=share, home=(share, talk)))
        rig.wait(random.expovariate(2))

        blocks = {view: set() for view in views}
        tokens = Counter()
        for each in rig.leases:
            tokens[each.tenant] += len(set(each.digests) - blocks[each.view]) * each.block_size
            blocks[each.view].update(each.digests)
        assert all(len(blocks[v]) == v.leased_blocks <= v.lease_budget for v in views)
        # Moves are not refused, and may part leases that shared blocks.
        assert tokens["y"] <= 0.2 * 3 * CACHE / 2 + 2 * 2048
        named |= {m.name for _, placed in rig.placements.values() for m in placed.leases if m.name}
        assert named == {each.name for each in rig.leases if each.name}
    rig.wait(2000)
    assert all(job in rig.cached_tokens for job in jobs)
    assert (len(rig.leases), rig.scheduler.wake_at_s) == (0, None)
    for view in views:
        assert view.leased_blocks == view.pinned_leased_blocks == view.pinned_blocks == 0


def test_the_prompts_that_are_kept_level_off():
    rig, random = Rig(Engine("a", 256), Engine("b", 256)), Random(0)

    def kept_after(requests):
        for _ in range(requests):
            rig.ask((random.randrange(300), 1024), (random.random(), 4096), marks=[1024, 5120])
            rig.wait(0.5)
        for log in (rig.errands, rig.placements, rig.cached_tokens):
            log.clear()
        gc.collect()
        return sum(type(each) is Job for each in gc.get_objects())

    first = kept_after(700)
    assert kept_after(1400) < first + 80


def test_a_lease_is_touched_in_time_though_others_use_the_engine_too():
    rig, _ = one_worker()
    engine = rig.engines["a"]
    rig.ask(DOCUMENT, marks=[16_384])
    for number in range(100):
        rig.churn(4096)
        rig.serve_outsider(engine, ("outsider", number), 1024)
    assert set(rig.reasons()) == {"touch"}


def test_a_lease_that_gives_way_moves_to_a_worker_with_room():
    rig, only_a = Rig(Engine("a"), Engine("b")), frozenset("b")
    lease(rig, "idle", 40_960, avoid=only_a)
    rig.wait(200)
    assert lease(rig, "new", 40_960, avoid=only_a)
    rig.wait(10)
    assert (leased(rig), rig.leases.displaced) == ({"idle", "new"}, 0)
    assert "b" in rig.holders(("idle", 40_960))
