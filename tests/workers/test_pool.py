from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.protos import digest
from warmroute.workers.engine.pool import BlockPool


def serve(pool, digests):
    """One request, start to end. Returns the blocks that it hit and the digests that it evicted."""
    hit = pool.match(digests)
    pool.hold(hit)
    new, evicted = pool.allocate(len(digests) - len(hit))
    pool.store(new, digests[len(hit) :])
    pool.release(hit + new)
    return len(hit), evicted


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), max_size=6), max_size=40), st.integers(6, 14))
def test_it_is_a_least_recently_used_list_that_loses_tails_first(prompts, capacity):
    pool, oldest_first = BlockPool(capacity), []
    for prompt in prompts:
        digests = digest.chain(0, prompt, 1)
        hits = sum(d in oldest_first for d in digests)
        order = [d for d in oldest_first if d not in digests] + digests[::-1]
        evicted, oldest_first = order[:-capacity], order[-capacity:]
        assert serve(pool, digests) == (hits, evicted)
        assert pool.free_blocks == capacity


def test_a_block_is_safe_until_its_last_holder_lets_go():
    pool = BlockPool(2)
    serve(pool, [1])
    shared = pool.match([1])
    pool.hold(shared)
    pool.hold(shared)
    pool.release(shared)
    assert [serve(pool, [d])[1] for d in (2, 3)] == [[], [2]]
    pool.release(shared)
    assert [serve(pool, [d])[1] for d in (4, 5)] == [[3], [1]]


def test_a_digest_stays_until_its_last_copy_is_evicted():
    pool = BlockPool(2)
    blocks, _ = pool.allocate(2)
    pool.store(blocks, [1, 1])
    pool.release(blocks)
    assert (serve(pool, [2])[1], 1 in pool) == ([1], True)
    assert (serve(pool, [3])[1], 1 in pool) == ([1], False)
