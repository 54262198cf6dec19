import os
import random
import tracemalloc
from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.protos.digest import chain
from warmroute.router.core.outline import Finding, Outline
from warmroute.router.diagnosis.history import History, Record


def add(history, digests, outline=None):
    packed = array("Q", digests).tobytes()
    found = history.take(packed)
    outline = outline or Outline("", 0, 0, random.getrandbits(64))
    record = Record(outline, "m", Finding(1000, 16, 900), 16 * len(digests), packed)
    history.add(record)
    return record, found


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), max_size=9) | st.none(), max_size=40))
def test_it_finds_the_latest_prompt_with_the_longest_prefix(steps):
    history, kept = History(), []
    for tokens in steps:
        if tokens is None:
            history.forget(1)
            del kept[:1]
            continue
        digests = chain(0, tokens, 1)
        lengths = [len({*digests} & {*other}) for other, _ in kept]
        longest = max(lengths, default=0)
        having = [old for (_, old), n in zip(kept, lengths, strict=True) if n == longest > 0]
        record, (blocks, previous) = add(history, digests)
        assert blocks == longest
        assert previous is (having[-1] if having else None)
        kept.append((digests, record))
    history.forget(1 << 30)
    assert history.size_bytes == 0


def test_its_size_is_not_understated():
    def number():
        return random.getrandbits(64)

    history = History()
    tracemalloc.start()
    for _ in range(6000):
        landmarks = tuple(number() for _ in range(4))
        outline = Outline(
            f"req_{number():024x}", 0.1, number(), number(), 0, os.urandom(32), 1, number()
        )
        outline.landmarks = landmarks
        add(history, [number() for _ in range(20)], outline)
        if history.size_bytes > 2 << 20:
            history.forget(1 << 16)
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_bytes < 1.1 * history.size_bytes
