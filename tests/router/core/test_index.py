"""The compact structures, each against the plain one that it stands for."""

from random import Random

import pytest

from tests.router.core.harness import BLOCK, job
from tests.router.core.test_properties import random_parts
from warmroute.router.core.digest_set import DigestSet
from warmroute.router.core.holders import Holders, landmarks
from warmroute.router.core.pinned import Pinned
from warmroute.router.core.spans import Span, Spans, longest_shared


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("only_real_changes", [True, False])
def test_a_digest_set_is_a_set(seed, only_real_changes):
    random, digests, model = Random(seed), DigestSet(), set()
    universe = [0, 2**64 - 1, *(random.getrandbits(64) for _ in range(6000))]
    for _ in range(60):
        size = random.choice((1, 30, 300, 2000))
        stored, removed = random.sample(universe, size), random.sample(universe, size)
        if only_real_changes:
            stored, removed = [*{*stored} - model], [*{*removed} & model]
        digests.change(stored, removed)
        model = model - {*removed} | {*stored}
        asked = [*universe[:50], *stored[:50], *removed[:50]]
        assert [each in digests for each in asked] == [each in model for each in asked]
        assert list(digests) == sorted(model)
        assert len(digests) == len(model) or not only_real_changes


@pytest.mark.parametrize("seed", range(10))
def test_pinned_prompts_share_what_a_scan_finds(seed):
    random, pinned, model = Random(seed), Pinned(), []
    for _ in range(100):
        digests = job(*random_parts(random)).digests[BLOCK]
        assert pinned.shared_blocks(digests) == longest_shared(digests, model)
        if model and random.random() < 0.4:
            gone = model.pop(random.randrange(len(model)))
            assert pinned.remove(gone) == longest_shared(gone, model)
        else:
            assert pinned.add(digests) == longest_shared(digests, model)
            model.append(digests)


def test_holders_are_found_by_how_much_they_have():
    holders, digests = Holders(), job(("document", 32_000)).digests[BLOCK]
    for bit, blocks in {1: 500, 2: 2000, 4: 500, 8: 1000}.items():
        holders.add(bit, landmarks(digests[:blocks], BLOCK))
    marks = landmarks(digests, BLOCK)
    assert holders.find(marks, -1, 5) == [2, 8, 1 | 4]
    assert holders.find(marks, 1 | 8, 1) == [8]
    holders.remove(2, landmarks(digests[500:], BLOCK))
    assert holders.find(marks, -1, 5) == [8, 1 | 2 | 4]
    for bit in (1, 2, 4, 8):
        holders.remove(bit, marks)
    assert not holders


def test_old_spans_keep_one_copy_of_what_they_share():
    spans, jobs = Spans(), [job(("system", 4096), (number, 160)) for number in range(20)]
    for one in jobs:
        spans.add(Span(one.digests[BLOCK], 0, 266, 0, job=one))
        spans.drop_jobs(2000)
    *old, newest = spans
    assert [list(span.digests) for span in spans] == [one.digests[BLOCK] for one in jobs]
    assert len({id(span.digests.head) for span in old}) == 1
    assert spans.take(jobs[3].digests[BLOCK]) == [(newest, 256), (old[3], 10)]


def test_only_the_newest_spans_keep_their_jobs():
    spans = Spans()
    for number in range(10):
        spans.add(Span([number], 0, 1, number, job=job(body_bytes=100_000)))
        spans.drop_jobs(350_000)
    assert [span.used_s for span in spans if span.job] == [7, 8, 9]
    spans.trim(2, 10)
    spans.drop_jobs(250_000)
    assert [span.used_s for span in spans if span.job] == [8, 9]
