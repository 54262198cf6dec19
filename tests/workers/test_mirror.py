import asyncio
import random
from contextlib import ExitStack

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_engine import BLOCK_SIZE, MODEL, digests, removed, stored, tokens
from warmroute.protos.heartbeat_pb2 import CPU, GPU
from warmroute.protos.relearn import RELEARN_SESSION
from warmroute.workers.engine.generation import Generation
from warmroute.workers.engine.profile import Profile
from warmroute.workers.engine.runner import Runner
from warmroute.workers.events import (
    AllBlocksCleared,
    BlockStored,
    decode_batch,
    encode_batch,
)
from warmroute.workers.mirror import Mirror, Unmirrorable
from warmroute.workers.tasks import cancel

RELEARN = {"session_id": RELEARN_SESSION}
PICTURE = ["picture", 2]


def mirror_after(*batches, exact=True):
    mirror = Mirror(MODEL, BLOCK_SIZE, capacity_blocks=100)
    mirror.start_over(exact=exact)
    for batch in batches:
        mirror.apply(batch)
    return mirror


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([stored(1, 2, 3, extra_keys=[None, [PICTURE], None]), stored(4, parent=3)], digests(1)),
        ([stored(1, 2, extra_keys=[[PICTURE, "salt"], None])], []),
        ([stored(1), stored(2, parent=1, extra_keys=[["an older release's picture"]])], digests(1)),
        ([stored(1, extra_keys=[[b"embeddings"]])], []),
        ([stored(1, 2, lora_id=5)], []),
        ([stored(1, medium="TAPE")], []),
        ([stored(0), stored(2, parent=0)], digests(0, 2)),
        ([stored(b"a", texts=[1]), stored(b"b", texts=[2], parent=b"a")], digests(1, 2)),
        ([stored(1), stored(2, texts=[1]), removed(1)], digests(1)),
        ([stored(1, 2), stored(1, 2, **RELEARN), removed(2)], digests(1)),
        ([stored(1, 2), stored(2, parent=1, **RELEARN), removed(2)], digests(1, 2)),
        ([stored(1), stored(1, 2)], digests(1, 2)),
        ([stored(1), removed(7)], digests(1)),
    ],
    ids=[
        "media end the chain",
        "media in the first block",
        "media named by a string",
        "prompt embeddings",
        "an adapter with no name",
        "an unknown tier",
        "a hash of zero",
        "hashes as bytes",
        "two hashes for one digest",
        "a hit reported again",
        "a new copy while relearning",
        "a first block computed again",
        "an unknown removal",
    ],
)
def test_residency_stays_exact(events, expected):
    mirror = mirror_after(*([event] for event in events))
    assert (set(mirror.resident[GPU]), mirror.exact) == (set(expected), True)


def test_an_offload_with_no_tokens_keeps_its_blocks_salt():
    offload = BlockStored([1], None, [], 0, medium="CPU")
    mirror = mirror_after([stored(1, extra_keys=[["s"]])], [removed(1), offload])
    assert (list(mirror.resident[GPU]), list(mirror.resident[CPU])) == ([], digests(1, salt="s"))


def test_orphans_are_named_with_their_root_except_past_media():
    mirror = mirror_after(
        [stored(2, 3, parent=1), stored(4, 5, parent=1, extra_keys=[None, [PICTURE]])],
        [stored(6, parent=5), stored(7, parent=3), removed(7)],
    )
    assert (mirror.exact, dict(mirror.resident[GPU])) == (False, {})
    changes = mirror.apply([stored(1, extra_keys=[["s"]], **RELEARN)])
    assert changes == {
        GPU: dict.fromkeys(digests(1, 2, 3, salt="s") + digests(1, 4, salt="s"), True)
    }


def test_it_is_exact_only_after_a_fresh_block_and_every_orphan_have_left():
    mirror = mirror_after([stored(1)], [stored(3, parent=2)], [stored(4)], exact=False)
    seen = []
    for block in (9, 1, 4, 3):
        mirror.apply([removed(block)])
        seen.append(mirror.exact)
    assert seen == [False, False, False, True]


def test_memory_is_given_back_when_blocks_leave():
    mirror = mirror_after(
        [stored(1, 2), stored(4, 5, parent=3), stored(6, extra_keys=[[PICTURE]])],
        [removed(1, 2, 4, 5, 6)],
    )
    names = mirror._names
    held = [names.digests, names.orphans, names._waiting, mirror._fresh, mirror._reported[GPU]]
    assert not any([*held, *mirror._copies.values(), *mirror.resident.values()])


@pytest.mark.parametrize(
    "event",
    [
        stored(1, kv_cache_spec_kind="sliding_window"),
        BlockStored([1], None, tokens(1, 2), BLOCK_SIZE),
        BlockStored([1], None, tokens(1, 2), 2 * BLOCK_SIZE),
    ],
)
def test_a_sparse_cache_is_refused(event):
    with pytest.raises(Unmirrorable):
        mirror_after([event])


def test_older_releases_send_arrays_and_newer_ones_may_add_types():
    events = [
        ["BlockStored", [1, 2], None, tokens(1, 2), BLOCK_SIZE, None],
        ["BlockStored", [3], 2, tokens(3), BLOCK_SIZE, 1, "CPU", "poet"],
        {"type": "BlockMoved"},
        {"type": "BlockRemoved", "block_hashes": [b"x"], "medium": None, "novel": 1},
        ["BlockRemoved", [2]],
        ["AllBlocksCleared"],
    ]
    assert decode_batch(msgspec.msgpack.encode([1.5, events])) == [
        stored(1, 2),
        stored(3, parent=2, lora_id=1, medium="CPU", lora_name="poet"),
        removed(b"x"),
        removed(2),
        AllBlocksCleared(),
    ]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4))
def test_a_corrupted_batch_is_read_or_refused(edits):
    payload = bytearray(encode_batch([stored(1, 2, extra_keys=[["s"], None]), removed(2)]))
    for position, byte in edits:
        payload[position % len(payload)] = byte
    try:
        events = decode_batch(bytes(payload))
    except ValueError:
        return
    try:
        mirror = mirror_after(events)
    except Unmirrorable:
        return
    assert len(mirror.resident[GPU]) <= 2


class Instant:
    """An executor that takes no time, over a cache small enough to evict and preempt."""

    profile = Profile(cache_tokens=40 * BLOCK_SIZE, batch_tokens=24)

    async def run(self, step):
        await asyncio.sleep(0)
        return dict.fromkeys([*step.decodes, *(chunk.sequence for chunk in step.prefills)], 0)


def random_generation(rng, relearn):
    prompt = tokens(*rng.choices((1, 2), k=rng.randint(1, 8))) + [3] * rng.randrange(BLOCK_SIZE)
    return Generation(
        prompt_tokens=len(prompt),
        max_output_tokens=rng.randint(1, 12),
        digests=[],
        tokens=prompt,
        adapter=rng.choice((None, None, "x")),
        salt=rng.choice((None, None, "x")),
        session_id=RELEARN_SESSION if relearn else None,
        reports_hits=relearn,
        stop_tokens=frozenset(),
        open_ended=False,
        temperature=0,
        top_p=1,
        randomness=rng,
    )


@pytest.mark.parametrize("seed", range(12))
async def test_under_random_load_it_never_claims_too_much_and_converges_after_a_gap(seed):
    rng = random.Random(seed)
    # The built-in engine's hashes are digests too, of a model with an empty name.
    mirror = Mirror("", BLOCK_SIZE, capacity_blocks=40)
    agreements = []

    def hear(events):
        if len(agreements) == 100:
            mirror.start_over(exact=False)
        else:
            mirror.apply(decode_batch(encode_batch(events)))
        held = set(runner.batcher.pool._copies)
        assert held.issuperset(mirror.resident[GPU])
        agreements.append(mirror.exact and held == set(mirror.resident[GPU]))

    runner = Runner(Instant(), BLOCK_SIZE, hear)
    running = asyncio.create_task(runner.run())
    while len(agreements) < 400 and not running.done():
        with ExitStack() as stack:
            for _ in range(rng.randint(1, 6)):
                stack.enter_context(runner.generating(random_generation(rng, not mirror.exact)))
            for _ in range(rng.randint(1, 20)):
                await asyncio.sleep(0)
    await cancel(running)
    assert all(agreements[:100]) and not agreements[100] and all(agreements[200:])


def test_a_batch_nested_without_end_is_garbled():
    with pytest.raises(ValueError, match="nested too deeply"):
        decode_batch(b"\x92\x00" + b"\x91" * 100_000)


BLOCKS = st.lists(st.integers(0, 5), max_size=3)
PLACES = {"medium": st.sampled_from([None, "CPU"]), "group_idx": st.sampled_from([None, None, 1])}
EVENTS = st.builds(lambda blocks, **place: removed(*blocks, **place), BLOCKS, **PLACES) | st.builds(
    lambda blocks, **fields: stored(*blocks, **fields),
    BLOCKS,
    parent=st.none() | st.integers(0, 5),
    session_id=st.sampled_from([None, RELEARN_SESSION]),
    extra_keys=st.sampled_from([None, [["salt"]], [None, [PICTURE]]]),
    **PLACES,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(EVENTS, max_size=3), max_size=8))
def test_the_changes_add_up_to_the_mirror_even_if_blocks_are_their_own_ancestors(batches):
    mirror, told = mirror_after(), set()
    for batch in batches:
        generation, changes = mirror.generation, mirror.apply(batch)
        if mirror.generation != generation:
            told.clear()
        for tier, change in changes.items():
            assert all(((tier, each) in told) != resident for each, resident in change.items())
            told ^= {(tier, each) for each in change}
        assert told == {(tier, each) for tier, held in mirror.resident.items() for each in held}
