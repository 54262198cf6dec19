"""The batcher and its pool: their own rules, and step by step against vLLM's scheduler."""

import random
from collections import Counter
from copy import deepcopy

import pytest

from tests.support.builtin import MODEL
from tests.support.vllm_core import Arrival, State, Turn, run_on_vllm
from warmroute.protos import digest
from warmroute.workers.engine.batcher import Batcher, Removed, Sequence
from warmroute.workers.engine.profile import Profile

# Each with its block size. In the first, prompts take several steps and crowd each other out.
ENGINES = [
    (Profile(cache_tokens=640, context_tokens=400, batch_tokens=70, batch_sequences=6), 16),
    (Profile(cache_tokens=1200, context_tokens=400, batch_tokens=512, batch_sequences=32), 8),
]


def random_script(seed):
    """Forks and exact repeats of a few stems, in bursts and lulls, some of them aborted."""
    rng = random.Random(seed)
    stems = [rng.choices(range(100, 900), k=320) for _ in range(4)]
    script, names = [], []
    for _ in range(40):
        arrivals = []
        for _ in range(rng.choice([0, 1, 1, 5])):
            prompt = rng.choice(stems)[: rng.choice([1, 16, 128, 320, rng.randint(1, 320)])]
            prompt += rng.choices(range(100, 900), k=rng.choice([0, 0, 1, 40]))
            names.append(f"{seed}-{len(names)}")
            arrivals.append(Arrival(names[-1], prompt, rng.choice([1, 5, 30, 200])))
        script.append(Turn(arrivals, rng.sample(names[-6:], min(len(names), rng.randint(0, 1)))))
        script += [Turn([], [])] * rng.choice([0, 0, 3, 20])
    return script


class Harness:
    """Drives a batcher as an engine does, and follows its cache from its events alone."""

    def __init__(self, profile, block_size):
        self.batcher = Batcher(profile, block_size)
        self.sequences, self.names, self.tokens = {}, {}, {}
        self.copies = Counter()
        self.seen = Counter()

    def run(self, script):
        turns = list(reversed(script))
        while turns or self.batcher.running or self.batcher.waiting:
            self.take(turns.pop() if turns else Turn([], []))
            yield self.step()

    def take(self, turn):
        for name, prompt, max_tokens in turn.arrivals:
            sequence = self.sequences[name] = Sequence(len(prompt), max_tokens, [])
            self.names[sequence], self.tokens[sequence] = name, []
            self._extend(sequence, prompt)
            self.batcher.add(sequence)
        for name in turn.aborts:
            self.batcher.remove(self.sequences[name])

    def step(self):
        batcher, sampled, cached_tokens = self.batcher, {}, {}
        was_running = set(batcher.running)
        self.last_step = step = batcher.plan()
        self.seen["preemptions"] += len(was_running.intersection(batcher.waiting))
        for event in step.events if step else ():
            if isinstance(event, Removed):
                self.seen["evictions"] += 1
                self.copies.subtract(event.digests)
            else:
                self.copies.update(event.sequence.digests[event.first : event.last])
        for sequence in batcher.complete(step) if step else ():
            # The weightless worker's choice.
            token = sampled[self.names[sequence]] = 2000 + len(self.tokens[sequence]) % 500
            self._extend(sequence, [token])
            if sequence.output_tokens == 1:
                cached_tokens[self.names[sequence]] = sequence.cached_tokens
                self.seen["hits"] += bool(sequence.cached_tokens)
        self.seen["second copies"] += max(self.copies.values(), default=0) > 1
        return State(
            running=[(self.names[s], s.computed_tokens) for s in batcher.running],
            waiting=[self.names[s] for s in batcher.waiting],
            sampled=sampled,
            cached_tokens=cached_tokens,
            free_blocks=batcher.pool.free_blocks,
            digests=sorted(self.copies.elements()),
        )

    def _extend(self, sequence, tokens):
        self.tokens[sequence] += tokens
        sequence.digests = digest.chain(0, self.tokens[sequence], self.batcher.block_size)


def test_every_step_is_vllms():
    scripts = [random_script(seed) for seed in range(5)]
    results = run_on_vllm(MODEL, [(*engine, scripts) for engine in ENGINES])
    for engine, runs in zip(ENGINES, results, strict=True):
        seen = Counter()
        for script, expected in zip(scripts, runs, strict=True):
            harness = Harness(*engine)
            for number, (ours, vllms) in enumerate(zip(harness.run(script), expected, strict=True)):
                assert ours._asdict() == vllms._asdict(), f"at step {number} of {engine}"
            seen += harness.seen
        assert seen.keys() == {"hits", "evictions", "preemptions", "second copies"}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(10, 14))
def test_limits_hold_events_tell_the_cache_and_every_request_ends(engine, seed):
    profile, size = engine
    harness, script = Harness(*engine), random_script(seed)
    batcher, pool = harness.batcher, harness.batcher.pool
    for state in harness.run(script):
        held = {block for sequence in batcher.running for block in sequence.blocks}
        assert len(held) + pool.free_blocks == pool.capacity_blocks
        assert len(state.running) <= profile.batch_sequences
        assert len(state.digests) <= pool.capacity_blocks
        assert all(count >= 0 and (d in pool) == (count > 0) for d, count in harness.copies.items())
        assert all(len(s.blocks) == -(-s.computed_tokens // size) for s in batcher.running)
        if step := harness.last_step:
            tokens = len(step.decodes) + sum(end - start for _, start, end in step.prefills)
            assert 0 < tokens <= profile.batch_tokens
        else:
            assert not state.running and not state.waiting
    aborted = {name for turn in script for name in turn.aborts}
    for name, prompt, max_tokens in (arrival for turn in script for arrival in turn.arrivals):
        whole = min(max_tokens, profile.context_tokens - len(prompt))
        assert name in aborted or harness.sequences[name].output_tokens == whole
    assert pool.free_blocks == pool.capacity_blocks


@pytest.mark.parametrize("engine", ENGINES)
def test_a_repeated_step_ends_where_single_steps_do_and_takes_as_long(engine):
    def outcome(in_runs):
        batcher, now_s, ends_s, cached, steps = Batcher(*engine), 0.0, {}, {}, 0
        for sequence in (own := deepcopy(sequences)):
            batcher.add(sequence)
        while step := batcher.plan():
            repeats = step.repeats if in_runs else 1
            now_s += step.duration_s(engine[0], repeats)
            steps += 1
            for sequence in batcher.complete(step, repeats):
                ends_s[own.index(sequence)] = now_s
                cached[own.index(sequence)] = sequence.cached_tokens
        return ends_s, cached, steps

    sequences = [
        Sequence(len(prompt), limit, digest.chain(0, prompt + [7] * limit, engine[1]))
        for turn in random_script(20)
        for _, prompt, limit in turn.arrivals
    ]
    (ends_s, cached, steps), (run_ends_s, run_cached, runs) = outcome(False), outcome(True)
    assert (run_ends_s, run_cached) == (pytest.approx(ends_s), cached)
    assert runs < steps


def test_a_prompt_that_leaves_no_room_is_refused():
    batcher = Batcher(Profile(cache_tokens=64), 16)
    batcher.add(Sequence(63, 10, []))
    with pytest.raises(ValueError, match="context length of 64"):
        batcher.add(Sequence(64, 1, []))
