"""A scheduler with workers whose heartbeats the test writes."""

from collections import Counter
from dataclasses import replace

from warmroute.protos import digest
from warmroute.protos.heartbeat_pb2 import EXACT, GPU, Heartbeat, Load, WorkerInfo
from warmroute.router.core.job import Job, Placement
from warmroute.router.core.scheduler import Scheduler

BLOCK = 16


def job(*parts, home=None, **fields):
    """A prompt of `(name, tokens)` parts. Equal leading parts make an equal prefix."""
    digests, last = [], 0
    for name, tokens in parts:
        for index in range(tokens // BLOCK):
            last = digest.seed(f"{last} {name} {index}", None, None)
            digests.append(last)
    tokens = sum(tokens for _, tokens in parts) + 1
    return Job(tokens, {BLOCK: digests}, last if home is None else home, **fields)


class Bench:
    def __init__(self, workers=4, capacity_tokens=400_000, knowledge=EXACT, **options):
        self.scheduler = Scheduler(**options)
        self.now_s = 100.0
        self.where = {}
        self._capacity_blocks = capacity_tokens // BLOCK
        self._knowledge = knowledge
        self._sequences = {}
        for number in range(workers):
            self.join(f"w{number}")

    def join(self, name, stored=(), **info):
        defaults = {"capacity_blocks": self._capacity_blocks, "context_tokens": 1 << 20}
        self._sequences[name] = -1
        worker = WorkerInfo(name=name, block_size=BLOCK, **defaults | info)
        return self.beat(name, stored, snapshot=True, worker=worker)

    def beat(self, name, stored=(), removed=(), tier=GPU, running=0, age_s=0.0, **fields):
        self._sequences[name] += 1
        made_at_s = self.now_s - age_s
        heartbeat = Heartbeat(
            sequence=self._sequences[name],
            made_at_s=made_at_s,
            load=Load(running=running, read_at_s=made_at_s),
            knowledge=self._knowledge,
            serving=True,
            **fields,
        )
        heartbeat.changes.add(tier=tier, stored=stored, removed=removed)
        self.scheduler.observe(name, heartbeat, self.now_s)
        return self.poll()

    def poll(self, after_s=0.0):
        self.now_s += after_s
        decisions = self.scheduler.poll(self.now_s)
        self.where |= {d.job: d.worker for d in decisions if isinstance(d, Placement)}
        # So that a test can state a whole placement without working out a pace.
        return [replace(d, saved_token_s=0.0) if isinstance(d, Placement) else d for d in decisions]

    def submit(self, *jobs):
        decisions = []
        for one in jobs:
            self.scheduler.submit(one, self.now_s)
            decisions += self.poll()
        return decisions

    def first_token(self, one):
        self.scheduler.first_token(one, self.now_s)
        return self.poll()

    def finish(self, one, cached_tokens=None, output_tokens=None):
        self.scheduler.finish(one, self.now_s, cached_tokens, output_tokens)
        return self.poll()

    def spread(self, jobs):
        return Counter(self.where[one] for one in jobs if one in self.where)
