import math

import pytest

from tests.support.builtin import tokenizer
from warmroute.benchmarks.generators import GENERATORS, generate
from warmroute.benchmarks.prompts import WORDS, PromptWriter
from warmroute.benchmarks.results import floor, summarize
from warmroute.benchmarks.scale import Scale, cut_sessions, head
from warmroute.benchmarks.workload import BenchError, Request, Workload
from warmroute.workers.engine.profile import Profile

BEST_HIT_SHARES = {
    "chat": (0.6, 0.9),
    "agents": (0.9, 1),
    "documents": (0.85, 1),
    "hot-prompt": (0.85, 1),
    "no-reuse": (0, 0),
}


def floor_summary(workload, profile):
    return summarize("floor", 1, floor(workload, profile), profile)


@pytest.mark.parametrize("name", GENERATORS)
def test_generators_are_seeded_and_well_formed(name):
    workload = generate(name, workers=1, seed=3)
    assert workload == generate(name, workers=1, seed=3) != generate(name, workers=1, seed=4)
    parents = {}
    for index, request in enumerate(workload.requests):
        assert len(request.blocks) == math.ceil(request.prompt_tokens / workload.block_tokens)
        assert request.prompt_tokens + request.output_tokens < Profile().context_tokens
        assert (request.after is None) != (request.arrival_s is None)
        assert request.after is None or request.after < index
        for parent, block in zip([None, *request.blocks], request.blocks, strict=False):
            assert parents.setdefault(block, parent) == parent
    least, most = BEST_HIT_SHARES[name]
    assert least <= floor_summary(workload, Profile()).hit_share <= most


def test_generated_load_grows_with_the_fleet():
    small, large = (len(generate("no-reuse", workers).requests) for workers in (1, 4))
    assert large / small == pytest.approx(4, rel=0.15)


def test_a_scaled_workload_on_a_scaled_engine_is_the_same_run_but_quicker():
    workload, scale = generate("agents", workers=1), Scale(tokens=16, clock=10)
    full = floor_summary(workload, Profile())
    small = floor_summary(scale.workload(workload), scale.profile(Profile()))
    assert small.hit_share == pytest.approx(full.hit_share, abs=0.002)
    # Each step of a prefill stands for 16, as a step of a decode does.
    coarse = floor_summary(workload, Profile(step_s=16 * Profile().step_s))
    assert small.ttft_mean_s == pytest.approx(coarse.ttft_mean_s / 10, rel=0.02)
    assert small.tpot_mean_s / scale.slo.tpot_s == pytest.approx(full.tpot_mean_s / 0.1, rel=0.01)
    assert scale.workload(workload).requests[1].delay_s == workload.requests[1].delay_s / 10


def test_blocks_must_divide():
    with pytest.raises(BenchError, match="cannot be divided by 3"):
        Scale(tokens=3).workload(Workload("w", 16, []))


def test_cut_sessions_keep_their_links():
    def turn(tokens, after):
        return Request(
            tokens, 1, [0], 0.0 if after is None else None, after, 0 if after is None else 6
        )

    turns = [turn(1, None), turn(2, 0), turn(3, 1), turn(4, 2), turn(5, None), turn(6, 4)]
    cut = cut_sessions(Workload("w", 16, turns), pauses_s=10).requests
    assert [(r.prompt_tokens, r.after) for r in cut] == [(1, None), (2, 0), (5, None), (6, 2)]


def test_prompts_match_as_text_and_as_tokens_alike():
    assert len(set(WORDS)) == 256
    assert len(tokenizer().text_tokens("".join(WORDS))) == 256
    requests = [Request(40, 1, blocks) for blocks in ([1, 2, 3], [1, 2, 2**64 - 1])]
    writer = PromptWriter(Workload("w", 16, requests))
    first, second = ("".join(writer.turns(request)) for request in requests)
    for split in (str.split, tokenizer().text_tokens):
        assert len(split(first)) == len(split(second)) == 40
        assert split(first)[:32] == split(second)[:32]
        assert split(first)[32:] != split(second)[32:]
    assert first.startswith(*writer.turns(Request(20, 1, [1, 2])))


def test_the_opening_tells_sessions_apart_and_stays_the_same_in_each():
    workload = Scale(tokens=32).workload(head(generate("agents", workers=1), 300))
    writer = PromptWriter(workload)
    openings = {(r.session, writer.turns(r)[0]) for r in workload.requests}
    sessions, texts = zip(*openings, strict=True)
    assert len(openings) == len(set(sessions)) == len(set(texts)) > 5
