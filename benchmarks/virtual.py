"""Runs a workload through a routing policy and a fleet of built-in engines, in virtual time.

A policy learns only what a live router would, and as late: it sees prompts, heartbeats, first
tokens and ends, but never an output's length in advance, a later request or an engine's state.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from math import inf
from random import Random

from warmroute.benchmarks.clock import Clock
from warmroute.benchmarks.geography import Geography
from warmroute.benchmarks.policies import ENTRIES, Policy
from warmroute.benchmarks.policies.regional import across
from warmroute.benchmarks.results import Outcome
from warmroute.benchmarks.virtual_worker import VirtualWorker
from warmroute.benchmarks.workload import Workload
from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.job import Errand, Job, Placement, Recall, Share
from warmroute.workers.engine.batcher import Sequence
from warmroute.workers.engine.profile import Profile

# From a router's decision until the engine's scheduler has the request.
DISPATCH_DELAY_S = 0.002


def simulate(
    workload: Workload,
    policy: str,
    *,
    workers: int,
    speed: float,
    profile: Profile,
    timeout_s: float = 300.0,
    seed: int = 0,
    regions: int = 1,
    on_done: Callable[[Outcome], None] | None = None,
) -> list[Outcome]:
    """One outcome for each request. A client waits `timeout_s` for its first token."""
    random = Random(seed)
    entry, own_random = ENTRIES[policy], Random(random.random())
    geography = Geography(regions, workload.requests)
    rule = across(geography, entry, own_random) if regions > 1 else entry.build(own_random)
    fleet = VirtualFleet(workload, rule, workers, profile, timeout_s, random, on_done)
    fleet.geography = geography
    return fleet.run(speed)


@dataclass(eq=False, slots=True)
class _Call:
    index: int
    job: Job
    arrival_s: float
    worker: VirtualWorker | None = None
    sequence: Sequence | None = None
    first_token_s: float | None = None
    # What the engine had when it first took the request. A recalled one finds its own work too.
    cached_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class ErrandRun:
    errand: Errand
    ended_s: float
    cached_tokens: int
    # With the whole of each step that it took part in, though replies share those.
    engine_s: float


class VirtualFleet:
    def __init__(
        self,
        workload: Workload,
        policy: Policy,
        workers: int,
        profile: Profile,
        timeout_s: float,
        random: Random,
        on_done: Callable[[Outcome], None] | None = None,
        dispatch_s: float = DISPATCH_DELAY_S,
    ) -> None:
        self._requests = workload.requests
        self._block_size = workload.block_tokens
        self._profile = profile
        self._random = random
        self._policy = policy
        self._timeout_s = timeout_s
        self._on_done = on_done
        self._dispatch_s = dispatch_s
        self.clock = Clock()
        self.geography = Geography(1, workload.requests)
        self.workers: dict[str, VirtualWorker] = {}
        for number in range(workers):
            self.start_worker(f"worker-{number}")
        self.errand_runs: list[ErrandRun] = []
        # Requests that are due after this are not sent.
        self.closes_at_s = inf
        self._calls: dict[Job | Sequence, _Call] = {}
        self._errands: dict[Sequence, Errand] = {}
        self._followers: dict[int, list[int]] = defaultdict(list)
        self._outcomes: dict[int, Outcome] = {}
        # Output fills blocks too, but a workload's later prompts never repeat it.
        self._output_digests = count(random.getrandbits(63))
        self._wake_at_s: float | None = None

    def run(self, speed: float) -> list[Outcome]:
        for name, worker in self.workers.items():
            self._policy.observe(name, worker.snapshot(), 0.0)
        for index, request in enumerate(self._requests):
            if request.after is None:
                self.clock.call_at((request.arrival_s or 0.0) / speed, self._arrive, index)
            else:
                self._followers[request.after].append(index)
        self.clock.run()
        assert not self._calls
        return [self._outcomes[index] for index in sorted(self._outcomes)]

    def start_worker(self, name: str) -> VirtualWorker:
        """The policy has yet to be given its snapshot."""
        profile, size, random = self._profile, self._block_size, self._random
        worker = self.workers[name] = VirtualWorker(
            name, profile, size, self.clock, random, self._output, self._heartbeat
        )
        return worker

    def stop_worker(self, name: str) -> VirtualWorker:
        """Whatever it is serving fails."""
        worker = self.workers.pop(name)
        for sequence, errand in list(self._errands.items()):
            if errand.worker == name:
                del self._errands[sequence]
                self._policy.finish(errand.job, self.clock.now_s)
        for call in dict.fromkeys(self._calls.values()):
            if call.worker is worker:
                self._fail(call)
        return worker

    def _arrive(self, index: int) -> None:
        request, size, now_s = self._requests[index], self._block_size, self.clock.now_s
        if now_s > self.closes_at_s:
            return
        job = Job(
            request.prompt_tokens,
            {size: list(request.blocks[: request.prompt_tokens // size])},
            request.conversation,
            request.adapter,
            body_bytes=self.geography.body_bytes(request),
            share=Share(request.tenant),
            marks=request.marks,
            # Only an errand's way back to the prompt, which tells a policy nothing.
            content=index,
        )
        self._calls[job] = _Call(index, job, now_s)
        self.clock.call_at(now_s + self._timeout_s, self._time_out, job)
        self._policy.submit(job, now_s)
        self.poll()

    def poll(self) -> None:
        now_s = self.clock.now_s
        for decision in self._policy.poll(now_s):
            if isinstance(decision, Errand):
                self._run_errand(decision)
                continue
            call = self._calls[decision.job]
            if isinstance(decision, Placement):
                worker = call.worker = self.workers[decision.worker]
                self.clock.call_at(now_s + self._dispatch_s, self._start, call, worker)
            elif isinstance(decision, Recall):
                self.clock.call_at(now_s + self._dispatch_s, self._abort, call, call.worker)
                call.worker = None
            else:
                self._end(call, None)
        wake_at_s = self._policy.wake_at_s
        if wake_at_s is not None and (self._wake_at_s is None or wake_at_s < self._wake_at_s):
            self._wake_at_s = wake_at_s
            self.clock.call_at(max(wake_at_s, now_s), self._wake, wake_at_s)

    def _run_errand(self, errand: Errand) -> None:
        job = errand.job
        sequence = Sequence(job.prompt_tokens, 1, list(job.digests[self._block_size]))
        self._errands[sequence] = errand
        worker = self.workers[errand.worker]
        self.clock.call_at(self.clock.now_s + self._dispatch_s, worker.add, sequence)

    def _wake(self, wake_at_s: float) -> None:
        if wake_at_s == self._wake_at_s:
            self._wake_at_s = None
            self.poll()

    def _heartbeat(self, worker: VirtualWorker, heartbeat: Heartbeat) -> None:
        if self.workers.get(worker.name) is worker:
            self._policy.observe(worker.name, heartbeat, self.clock.now_s)
            self.poll()

    def _start(self, call: _Call, worker: VirtualWorker) -> None:
        if call.job not in self._calls:
            return
        request, size = self._requests[call.index], self._block_size
        if request.prompt_tokens >= worker.batcher.context_tokens:
            self._fail(call)
            return
        digests = list(call.job.digests[size])
        blocks = (request.prompt_tokens + request.output_tokens) // size
        digests += islice(self._output_digests, blocks - len(digests))
        call.sequence = Sequence(request.prompt_tokens, request.output_tokens, digests)
        self._calls[call.sequence] = call
        worker.add(call.sequence)

    def _abort(self, call: _Call, worker: VirtualWorker | None) -> None:
        if worker and call.sequence:
            if call.cached_tokens is None:
                call.cached_tokens = call.sequence.cached_tokens
            worker.remove(call.sequence)
            self._calls.pop(call.sequence, None)
            call.sequence = None

    def _output(self, sequence: Sequence) -> None:
        now_s = self.clock.now_s
        if errand := self._errands.pop(sequence, None):
            cached_tokens = sequence.cached_tokens or 0
            engine_s = self._profile.prefill_s(cached_tokens, sequence.prompt_tokens)
            self.errand_runs.append(ErrandRun(errand, now_s, cached_tokens, engine_s))
            self._policy.finish(errand.job, now_s, cached_tokens, 1)
            self.poll()
            return
        call = self._calls.get(sequence)
        if call is None or call.worker is None:
            return
        if call.first_token_s is None:
            call.first_token_s = now_s
            self._policy.first_token(call.job, now_s)
        if sequence.finished:
            self._policy.finish(call.job, now_s, sequence.cached_tokens, sequence.output_tokens)
            gaps = sequence.output_tokens - 1
            way_back_s = self.geography.round_trip_to_s(call.job, call.worker.name) / 2
            outcome = Outcome(
                request=self._requests[call.index],
                arrival_s=call.arrival_s,
                worker=call.worker.name,
                cached_tokens=min(
                    n for n in (sequence.cached_tokens, call.cached_tokens) if n is not None
                ),
                ttft_s=call.first_token_s + way_back_s - call.arrival_s,
                tpot_s=(now_s - call.first_token_s) / gaps if gaps else None,
                failed=False,
            )
            self._end(call, outcome, way_back_s)
        self.poll()

    def _time_out(self, job: Job) -> None:
        call = self._calls.get(job)
        if call is not None and call.first_token_s is None:
            if call.worker and call.sequence:
                call.worker.remove(call.sequence)
            self._fail(call)

    def _fail(self, call: _Call) -> None:
        self._policy.finish(call.job, self.clock.now_s)
        self._end(call, None)
        self.poll()

    def _end(self, call: _Call, outcome: Outcome | None, way_back_s: float = 0.0) -> None:
        del self._calls[call.job]
        if call.sequence:
            del self._calls[call.sequence]
        self._outcomes[call.index] = outcome or Outcome.failure(
            self._requests[call.index],
            call.arrival_s,
            self._timeout_s,
            call.worker.name if call.worker else None,
        )
        for index in self._followers.pop(call.index, ()):
            pause_s = way_back_s + self._requests[index].delay_s
            self.clock.call_at(self.clock.now_s + pause_s, self._arrive, index)
        if self._on_done:
            self._on_done(self._outcomes[call.index])
