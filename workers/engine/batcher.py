"""Continuous batching as vLLM does it by default, with no clock and no I/O.

A step gives its token budget to running sequences first, then to waiting ones in order of arrival.
A sequence is admitted only if its whole prompt fits. When a running one needs a block and none is
free, the newest is preempted, and later recomputes what the cache has lost.

The caller alternates `plan` and `complete`. `add` and `remove` may come at any time.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute.workers.engine.pool import BlockPool
from warmroute.workers.engine.profile import Profile


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_tokens: int
    max_output_tokens: int
    # One for each full block. The owner appends those that output fills, before the next `plan`.
    digests: list[int]
    output_tokens: int = 0
    # The prompt tokens found in the cache, once admitted.
    cached_tokens: int | None = None
    computed_tokens: int = 0
    finished: bool = False
    blocks: list[int] = field(default_factory=list)
    stored_blocks: int = 0


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int


class Stored(NamedTuple):
    """Blocks `first` to `last` (exclusive) of a sequence entered the cache."""

    sequence: Sequence
    first: int
    last: int


class Removed(NamedTuple):
    """One copy of each digest left the cache."""

    digests: list[int]


@dataclass(slots=True)
class Step:
    prefills: list[Chunk] = field(default_factory=list)
    # Each computes the one token at its `computed_tokens`.
    decodes: list[Sequence] = field(default_factory=list)
    decode_context_tokens: int = 0
    # Sequences that looked in the cache at this step; their chunks start where the hit ends.
    admitted: list[Sequence] = field(default_factory=list)
    events: list[Stored | Removed] = field(default_factory=list)
    # How many times in a row this same batch can run, if no sequence is added or removed.
    repeats: int = 1

    def duration_s(self, profile: Profile, repeats: int = 1) -> float:
        context = self.decode_context_tokens + len(self.decodes) * (repeats - 1) / 2
        prefill_s = sum(profile.chunk_s(start, end) for _, start, end in self.prefills)
        return repeats * (profile.step_s + profile.decode_context_s * context) + prefill_s


class Batcher:
    def __init__(self, profile: Profile, block_size: int) -> None:
        self.profile = profile
        self.block_size = block_size
        self.pool = BlockPool(profile.cache_tokens // block_size)
        # A sequence longer than the cache could never be admitted.
        self.context_tokens = min(profile.context_tokens, self.pool.capacity_blocks * block_size)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    @property
    def kv_usage(self) -> float:
        return 1 - self.pool.free_blocks / self.pool.capacity_blocks

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, cutting its output to what the context leaves."""
        room = self.context_tokens - sequence.prompt_tokens
        if room < 1:
            raise ValueError(
                f"The prompt has {sequence.prompt_tokens} tokens, which leaves no room for output "
                f"in this model's maximum context length of {self.context_tokens} tokens."
            )
        sequence.max_output_tokens = min(sequence.max_output_tokens, room)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, wherever it is. Its full blocks stay cached."""
        if not sequence.finished:
            sequence.finished = True
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            self._release(sequence)

    def reset_cache(self) -> bool:
        """Forget every cached block, unless some are in use."""
        if not self.running:
            self.pool = BlockPool(self.pool.capacity_blocks)
        return not self.running

    def plan(self) -> Step | None:
        """The next step, with its blocks allocated and stored; None when there is no work."""
        step = Step()
        waiting = len(self.waiting)
        budget = self._continue_running(step)
        if len(self.waiting) == waiting:
            self._admit_waiting(step, budget)
        else:
            step.repeats = 1
        if step.prefills:
            step.repeats = 1
        return step if step.prefills or step.decodes else None

    def complete(self, step: Step, repeats: int = 1) -> list[Sequence]:
        """Apply a step that has run. Returns the sequences that gained output."""
        advanced = [sequence for sequence in step.decodes if not sequence.finished]
        for sequence in advanced:
            sequence.computed_tokens += repeats
        for sequence, _, end in step.prefills:
            sequence.computed_tokens = end
            if end == sequence.prompt_tokens + sequence.output_tokens and not sequence.finished:
                advanced.append(sequence)
        for sequence in advanced:
            sequence.output_tokens += repeats
            if sequence.output_tokens >= sequence.max_output_tokens:
                self.remove(sequence)
        return advanced

    def _continue_running(self, step: Step) -> int:
        budget, size = self.profile.batch_tokens, self.block_size
        repeats = size
        # Preemption shortens this list from its end while it is being walked.
        for sequence in self.running:
            start = sequence.computed_tokens
            count = sequence.prompt_tokens + sequence.output_tokens - start
            if count > budget:
                count = budget
            if not count:
                break
            # Most decodes neither open a block nor fill one.
            offset = start % size
            crosses = not offset or offset + count >= size
            if crosses and not self._extend(sequence, start + count, step):
                break
            budget -= count
            if count == 1 and sequence.output_tokens:
                step.decodes.append(sequence)
                step.decode_context_tokens += start
                left = sequence.max_output_tokens - sequence.output_tokens
                if left < repeats or size - offset < repeats:
                    repeats = min(left, size - offset)
            else:
                step.prefills.append(Chunk(sequence, start, start + count))
        step.repeats = repeats
        return budget

    def _admit_waiting(self, step: Step, budget: int) -> None:
        size = self.block_size
        while self.waiting and budget and len(self.running) < self.profile.batch_sequences:
            sequence = self.waiting[0]
            tokens = sequence.prompt_tokens + sequence.output_tokens
            # The last token is always computed, since sampling needs its logits.
            hit = self.pool.match(sequence.digests[: (tokens - 1) // size])
            needed = -(-tokens // size) - len(hit) + self.pool.count_free(hit)
            if needed > self.pool.free_blocks:
                break
            self.running.append(self.waiting.popleft())
            self.pool.hold(hit)
            sequence.blocks, sequence.stored_blocks = hit, len(hit)
            start = sequence.computed_tokens = len(hit) * size
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
            end = min(tokens, start + budget)
            self._extend(sequence, end, step)
            budget -= end - start
            step.admitted.append(sequence)
            step.prefills.append(Chunk(sequence, start, end))

    def _extend(self, sequence: Sequence, end: int, step: Step) -> bool:
        """Make room up to position `end`. False if that preempted the sequence itself."""
        needed = -(-end // self.block_size) - len(sequence.blocks)
        while needed > self.pool.free_blocks:
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            if newest is sequence:
                return False
        blocks, evicted = self.pool.allocate(needed)
        sequence.blocks += blocks
        if evicted:
            step.events.append(Removed(evicted))
        first, last = sequence.stored_blocks, min(end // self.block_size, len(sequence.digests))
        if first < last:
            self.pool.store(sequence.blocks[first:last], sequence.digests[first:last])
            sequence.stored_blocks = last
            step.events.append(Stored(sequence, first, last))
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed_tokens = sequence.stored_blocks = 0
