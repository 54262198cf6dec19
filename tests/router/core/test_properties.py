from random import Random

import pytest

from tests.router.core.harness import BLOCK, Bench, job
from warmroute.router.core.job import Errand, Mark, Placement, QueueLimits, Recall, Share
from warmroute.router.core.spans import Span, Spans


def random_parts(random):
    sizes = (16, 160, 1024, 4096)
    return [
        (f"{depth}{(n := random.randrange(4))}", sizes[n]) for depth in range(random.randint(0, 4))
    ]


@pytest.mark.parametrize("seed", range(20))
def test_spans_evict_as_a_cache_of_single_blocks_does(seed):
    random, spans, model = Random(seed), Spans(), {}
    for now_s in range(100):
        digests = job(*random_parts(random)).digests[BLOCK]
        spans.add(Span(digests, 0, len(digests), now_s))
        spans.trim(900, 10**6)
        for digest in reversed(digests):
            model[digest] = model.pop(digest, None)
        model = dict.fromkeys(list(model)[-900:])
        kept = [d for span in spans for d in reversed(span.digests[span.start : span.end])]
        assert kept == list(model)
        assert spans.blocks == len(model)


def test_spans_keep_a_bounded_number_of_prompts_alive():
    spans = Spans()
    for number in range(2000):
        spans.add(Span([*range(99), 1000 + number], 0, 100, number))
        spans.trim(1000, 1000)
    assert len(spans) == 80


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_each_job_gets_one_fate_and_counts_return_to_zero(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("warmroute.router.core.scheduler._NARROW", 1)
    random = Random(seed)
    bench = Bench(workers=3, capacity_tokens=20_000, limits=QueueLimits(20, 50_000))
    scheduler, waiting, placed = bench.scheduler, {}, {}

    def follow(decisions):
        for decision in decisions:
            if isinstance(decision, Recall):
                del placed[decision.job]
                waiting[decision.job] = None
                continue
            if not isinstance(decision, Errand):
                del waiting[decision.job]
            if isinstance(decision, Placement | Errand):
                assert scheduler.workers[decision.worker].usable
                placed[decision.job] = decision.worker

    def end(one):
        served = placed.pop(one, None) and random.random() < 0.7
        waiting.pop(one, None)
        follow(bench.finish(one, *((0, random.randint(1, 300)) if served else ())))
        follow(bench.finish(one))

    for _ in range(400):
        action, name = random.random(), f"w{random.randrange(3)}"
        follow(bench.poll(random.expovariate(20)))
        one = random.choice(list(placed)) if placed else None
        if action < 0.35:
            new = job(
                *random_parts(random),
                streams=random.random() < 0.7,
                priority=random.randrange(2),
                body_bytes=2000,
                share=Share(random.choice("ab")),
                marks=[Mark(random.randrange(5000), 5.0)] * random.randrange(2),
                content="tokens",
            )
            waiting[new] = None
            follow(bench.submit(new))
        elif action < 0.5 and one:
            follow(bench.first_token(one))
        elif action < 0.7 and one:
            follow(bench.beat(placed[one], one.digests[BLOCK][: random.choice((32, 64, 9999))]))
        elif action < 0.94 and (placed or waiting):
            end(random.choice([*placed, *placed, *waiting]))
        elif action < 0.96:
            scheduler.lose(name, bench.now_s)
        elif action < 0.97:
            random.choice((scheduler.drain, scheduler.resume))(name, bench.now_s)
        else:
            follow(bench.join(name))
        follow(bench.poll())
        assert scheduler.queued == len(waiting)
        for worker, view in scheduler.workers.items():
            assert view.in_flight == list(placed.values()).count(worker)
            assert 0 <= view.pinned_blocks <= view.context_blocks

    follow(bench.poll(1000))
    while placed or waiting:
        end(next(iter(placed or waiting)))
        follow(bench.poll(1000))
    for view in scheduler.workers.values():
        assert (view.in_flight, view.pinned_blocks, view.context_blocks) == (0, 0, 0)
        assert (view.backlog_work, view.pinned_leased_blocks, view.leased_blocks) == (0, 0, 0)
    for name in scheduler.workers:
        bench.join(name)
    assert not (seed % 2 and scheduler._board.holders)


def test_a_span_that_is_added_late_is_evicted_by_when_it_was_used():
    spans = Spans()
    for used_s in (1, 3, 4, 2):
        spans.add(Span([used_s], 0, 1, used_s))
    assert [span.used_s for span in spans] == [1, 2, 3, 4]
