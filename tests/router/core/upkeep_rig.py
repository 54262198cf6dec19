"""The scheduler over block pools that can misbehave: store nothing, say nothing, or fail."""

from dataclasses import dataclass, field
from itertools import count

from xxhash import xxh3_64_intdigest

from warmroute.benchmarks.clock import Clock
from warmroute.protos.heartbeat_pb2 import BLIND, EXACT, Heartbeat, WorkerInfo
from warmroute.router.core.cost import Weights
from warmroute.router.core.job import Errand, Job, Mark, Placement, Share, Upkeep
from warmroute.router.core.scheduler import Scheduler
from warmroute.workers.engine.pool import BlockPool

TOKEN_S, TRIP_S = 32e-6, 0.01
CACHE = 102_400


def _digest(*key):
    return xxh3_64_intdigest(repr(key).encode())


@dataclass
class Engine:
    name: str
    block_size: int = 64
    blind: bool = False
    stores: bool = True
    fails_errands: bool = False
    # Seconds a token, where it can copy blocks at all.
    copy_s: float | None = None
    adapters: list = field(default_factory=list)
    epoch: int = 0
    free_at_s: float = 0.0


class Rig:
    def __init__(self, *engines, **upkeep):
        self.scheduler = Scheduler(upkeep=Upkeep(**upkeep), weights=Weights(recall=False))
        self.leases = self.scheduler.leases
        self.clock, self.engines, self._fresh = Clock(), {}, count()
        # Each with its time.
        self.errands, self.placements = [], {}
        self.cached_tokens, self.errand_s, self._wake_at_s = {}, 0.0, None
        for engine in engines:
            self.start(engine)

    @property
    def now_s(self):
        return self.clock.now_s

    def start(self, engine):
        """With an empty cache."""
        self.engines[engine.name] = engine
        engine.pool, engine.epoch = BlockPool(CACHE // engine.block_size), engine.epoch + 1
        engine.held = set()
        self.reconnect(engine)

    def reconnect(self, engine):
        info = WorkerInfo(
            name=engine.name,
            adapters=engine.adapters,
            block_size=engine.block_size,
            capacity_blocks=engine.pool.capacity_blocks,
            context_tokens=CACHE,
            copies_kv=engine.copy_s is not None,
        )
        engine.sequence, engine.heard = count(), True
        self._beat(engine, engine.held, (), snapshot=True, worker=info)

    def lose(self, engine):
        engine.heard = False
        self.scheduler.lose(engine.name, self.now_s)
        self.poll()

    def job(self, *parts, marks=(), share=None, home=None, **fields):
        """Each part is a text's name and its tokens. One more token follows them."""
        tokens, digests = sum(size for _, size in parts), {}
        for size in (64, 256):
            digests[size], end, names = [], 0, ()
            for name, length in parts:
                names, start, end = (*names, name), end, end + length
                digests[size] += [
                    _digest(names, size, n) for n in range(start // size, end // size)
                ]
        marks = [mark if isinstance(mark, Mark) else Mark(mark, 300) for mark in marks]
        home = _digest(parts[-1] if home is None else home)
        return Job(
            tokens + 1, digests, home, marks=marks, share=share or Share(), content=parts, **fields
        )

    def send(self, *parts, **fields):
        job = self.job(*parts, **fields)
        self.scheduler.submit(job, self.now_s)
        self.poll()
        return job

    def ask(self, *parts, **fields):
        """Returns once the request has been served."""
        job = self.send(*parts, **fields)
        while job not in self.cached_tokens:
            assert self.now_s < 1e5
            self.wait(0.05)
        return self.placements[job][1]

    def churn(self, tokens, **fields):
        for _ in range(tokens // 4096):
            self.ask((next(self._fresh) + 10**6, 4096), **fields)

    def serve_outsider(self, engine, name, tokens):
        """A request that the scheduler hears of only through heartbeats."""
        stored = self.job((name, tokens)).digests[engine.block_size]
        blocks, evicted = engine.pool.allocate(len(stored))
        engine.pool.store(blocks, stored)
        engine.pool.release(blocks)
        self._beat(engine, stored, evicted)

    def holders(self, *parts):
        job = self.job(*parts)
        return [e.name for e in self.engines.values() if job.digests[e.block_size][-1] in e.pool]

    def reasons(self):
        return [errand.reason for _, errand in self.errands]

    def wait(self, seconds):
        self.clock.run(self.now_s + seconds)

    def poll(self):
        for decision in self.scheduler.poll(self.now_s):
            if isinstance(decision, Errand):
                self.errands.append((self.now_s, decision))
                assert len(self.errands) < 20_000
            else:
                assert isinstance(decision, Placement), decision
                self.placements[decision.job] = self.now_s, decision
            self._run(decision, self.engines[decision.worker])
        wake_at_s = self.scheduler.wake_at_s
        if wake_at_s is not None and wake_at_s != self._wake_at_s:
            self._wake_at_s = wake_at_s
            self.clock.call_at(max(wake_at_s, self.now_s + 1e-3), self.poll)

    def _run(self, decision, engine):
        job, pool, errand = decision.job, engine.pool, isinstance(decision, Errand)
        if errand and engine.fails_errands:
            self.clock.call_at(self.now_s, self._finish, job)
            return
        digests = job.digests[engine.block_size]
        hit = pool.match(digests)
        pool.hold(hit)
        new, evicted = pool.allocate(len(digests) - len(hit) + 1)
        stored = digests[len(hit) :] if engine.stores else []
        pool.store(new[: len(stored)], stored)
        cached_tokens = len(hit) * engine.block_size
        token_s = engine.copy_s if errand and decision.source else TOKEN_S
        work_s = (job.prompt_tokens - cached_tokens) * token_s
        self.errand_s += errand * work_s
        engine.free_at_s = max(engine.free_at_s, self.now_s + TRIP_S) + work_s

        def end():
            pool.release(hit + new)
            if pool is engine.pool:
                gone = [digest for digest in evicted if digest not in pool]
                engine.held = (engine.held | set(stored)) - set(gone)
                self._beat(engine, stored, gone)
            if not errand:
                self.cached_tokens[job] = cached_tokens
            self._finish(job, cached_tokens, 1)

        self.clock.call_at(engine.free_at_s, end)

    def _finish(self, job, *usage):
        self.scheduler.finish(job, self.now_s, *usage)
        self.poll()

    def _beat(self, engine, stored, removed, **fields):
        if engine.heard:
            knowledge = BLIND if engine.blind else EXACT
            beat = Heartbeat(
                epoch=engine.epoch,
                sequence=next(engine.sequence),
                serving=True,
                knowledge=knowledge,
                **fields,
            )
            if not engine.blind:
                beat.changes.add(stored=stored, removed=removed)
            self.scheduler.observe(engine.name, beat, self.now_s)
            self.poll()
