"""Times a scheduler's every call, and weighs what it keeps, over a fleet in virtual time.

The engines are far plainer than those of `warmroute bench`, which would need gigabytes and an hour
for so many blocks. They prefill a step at a time, write at a fixed pace, and evict by last use.
"""

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from time import thread_time
from types import FunctionType, ModuleType
from typing import Any

from warmroute.benchmarks.clock import Clock
from warmroute.benchmarks.large.traffic import BLOCK_TOKENS, CACHE_TOKENS, Traffic
from warmroute.protos.heartbeat_pb2 import Heartbeat, WorkerInfo
from warmroute.router.core.digest_set import DigestSet
from warmroute.router.core.job import Errand, Job, Placement, Recall
from warmroute.router.core.residency import held_blocks, reusable_tokens
from warmroute.router.core.scheduler import Scheduler
from warmroute.router.core.spans import Span, Spans, longest_shared
from warmroute.workers.engine.profile import Profile

_PROFILE = Profile()
_CAPACITY = CACHE_TOKENS // BLOCK_TOKENS
_STEP_BLOCKS = _PROFILE.batch_tokens // BLOCK_TOKENS
_OUTPUT_TOKENS, _OUTPUT_TOKEN_S = 200, 0.015


@dataclass(eq=False)
class _Engine:
    name: str
    cache: DigestSet = field(default_factory=DigestSet)
    idle: Spans = field(default_factory=Spans)
    waiting: deque[Job] = field(default_factory=deque)
    # The blocks that each request holds, and how many of them it found cached.
    running: dict[Job, tuple[Sequence[int], int]] = field(default_factory=dict)
    stepping: bool = False
    sequence: int = 0

    def pinned(self, digests: Sequence[int]) -> int:
        return longest_shared(digests, (other for other, _ in self.running.values()))

    def store(self, job: Job) -> tuple[int, int, Heartbeat]:
        """One step of a prefill: the blocks that it had before and after, and the news."""
        digests = job.digests[BLOCK_TOKENS]
        start = held_blocks(digests, self.cache)
        end = min(start + _STEP_BLOCKS, len(digests))
        self.idle.take(digests[:start], self.pinned(digests))
        self.running[job] = digests[:end], self.running.get(job, ((), start))[1]
        over, removed = len(self.cache) + end - start - _CAPACITY, list[int]()
        for span in self.idle:
            if len(removed) >= over:
                break
            removed += span.digests[max(span.start, span.end - over + len(removed)) : span.end]
        self.idle.trim(self.idle.blocks - len(removed), sys.maxsize)
        stored, removed = sorted(digests[start:end]), sorted(removed)
        self.cache.change(stored, removed)
        self.sequence += 1
        heartbeat = Heartbeat(sequence=self.sequence, serving=True)
        heartbeat.changes.add(stored=stored, removed=removed)
        return start, end, heartbeat

    def release(self, job: Job, now_s: float) -> int:
        """Returns the tokens that it found cached."""
        digests, cached = self.running.pop(job, ((), 0))
        self.idle.add(Span(digests, self.pinned(digests), len(digests), now_s))
        return reusable_tokens(cached, BLOCK_TOKENS, job.prompt_tokens)


@dataclass
class Phase:
    # CPU time of each call with the poll that follows it, by the call's name.
    times_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The same for the calls that took a job in or decided one.
    decisions_s: list[float] = field(default_factory=list)
    placed: int = 0
    queued: list[int] = field(default_factory=list)


class Rig:
    def __init__(self, workers: int, mean_tokens: int) -> None:
        self.scheduler, self.phase = Scheduler(), Phase()
        self._traffic, self._clock = Traffic(workers, mean_tokens), Clock()
        self._engines = {f"w{number}": _Engine(f"w{number}") for number in range(workers)}
        self._where: dict[Job, _Engine] = {}
        self._errands: set[Job] = set()
        self._wake_at_s = inf
        for name in self._engines:
            info = WorkerInfo(name=name, block_size=BLOCK_TOKENS, capacity_blocks=_CAPACITY)
            info.context_tokens = _PROFILE.context_tokens
            snapshot = Heartbeat(snapshot=True, worker=info, serving=True)
            self._call(self.scheduler.observe, name, snapshot)

    @property
    def fill(self) -> float:
        views = self.scheduler.workers.values()
        return sum(view.resident_blocks for view in views) / _CAPACITY / len(views)

    def run(self, jobs: int, per_s: float, queued: int = 0) -> Phase:
        """Jobs arrive at random, but only while fewer than `queued` wait, if that is given."""
        phase, clock = Phase(), self._clock
        self.phase = phase
        while jobs:
            clock.run(clock.now_s + self._traffic.random.expovariate(per_s))
            if not queued or self.scheduler.queued < queued:
                jobs -= 1
                phase.queued.append(self.scheduler.queued)
                self._call(self.scheduler.submit, self._traffic.job())
        return phase

    def _call(self, method: Callable[..., Any] | None, *before: Any, **after: Any) -> None:
        scheduler, phase, now_s = self.scheduler, self.phase, self._clock.now_s
        started_s = thread_time()
        if method:
            method(*before, now_s, **after)
        decisions = scheduler.poll(now_s)
        took_s = thread_time() - started_s
        name = method.__name__ if method else "timer"
        phase.times_s[name].append(took_s)
        if decisions or name == "submit":
            phase.decisions_s.append(took_s)
        for decision in decisions:
            job = decision.job
            if isinstance(decision, Recall):
                engine = self._where.pop(job)
                if job in engine.waiting:
                    engine.waiting.remove(job)
                engine.release(job, now_s)
                phase.placed -= 1
            elif isinstance(decision, Placement | Errand):
                engine = self._where[job] = self._engines[decision.worker]
                engine.waiting.append(job)
                phase.placed += isinstance(decision, Placement)
                if isinstance(decision, Errand):
                    self._errands.add(job)
                if not engine.stepping:
                    self._step(engine)
        if scheduler.wake_at_s is not None and scheduler.wake_at_s < self._wake_at_s:
            # The live router's timers count whole milliseconds.
            self._wake_at_s = max(scheduler.wake_at_s, now_s + 0.001)
            self._clock.call_at(self._wake_at_s, self._wake, self._wake_at_s)

    def _wake(self, wake_at_s: float) -> None:
        if wake_at_s == self._wake_at_s:
            self._wake_at_s = inf
            self._call(None)

    def _step(self, engine: _Engine) -> None:
        engine.stepping = bool(engine.waiting)
        if engine.waiting:
            job = engine.waiting[0]
            start, end, heartbeat = engine.store(job)
            took_s = _PROFILE.step_s + _PROFILE.chunk_s(start * BLOCK_TOKENS, end * BLOCK_TOKENS)
            self._clock.call_at(self._clock.now_s + took_s, self._stepped, engine, job, heartbeat)

    def _stepped(self, engine: _Engine, job: Job, heartbeat: Heartbeat) -> None:
        self._call(self.scheduler.observe, engine.name, heartbeat)
        if job in engine.running and len(engine.running[job][0]) == len(job.digests[BLOCK_TOKENS]):
            engine.waiting.remove(job)
            tokens = 1 if job in self._errands else _OUTPUT_TOKENS
            end_s = self._clock.now_s + (tokens - 1) * _OUTPUT_TOKEN_S
            self._clock.call_at(end_s, self._finish, job, tokens)
            if job.streams:
                self._call(self.scheduler.first_token, job)
        self._step(engine)

    def _finish(self, job: Job, output_tokens: int) -> None:
        self._errands.discard(job)
        cached_tokens = self._where.pop(job).release(job, self._clock.now_s)
        self._call(
            self.scheduler.finish, job, cached_tokens=cached_tokens, output_tokens=output_tokens
        )


def kept_bytes(root: object) -> tuple[int, int]:
    """The memory of all that can be reached from `root`, and how much of it is prompts' text."""
    seen, stack, total, text = {id(root)}, [root], 0, 0
    while stack:
        each = stack.pop()
        # Python's allocator rounds up to 16 bytes.
        size = -(-sys.getsizeof(each) // 16) * 16
        total += size
        text += size if isinstance(each, bytes) and each.startswith(b"xxxxxxxx") else 0
        others = gc.get_referents(each)
        if isinstance(each, Span):
            others = [getattr(each, name) for name in each.__struct_fields__]
        elif isinstance(each, dict):
            others += [*each, *each.values()]
        for other in others:
            if id(other) not in seen and not isinstance(other, type | ModuleType | FunctionType):
                seen.add(id(other))
                stack.append(other)
    return total, text
