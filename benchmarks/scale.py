"""Shrinks a workload, so that small engines on a small machine can stand in for a fleet."""

import math
from dataclasses import dataclass, replace

from warmroute.benchmarks.results import DEFAULT_SLO, Slo
from warmroute.benchmarks.workload import BenchError, Request, Workload
from warmroute.workers.engine.profile import Profile

TIMEOUT_S = 300.0


@dataclass(frozen=True, slots=True)
class Scale:
    # One token stands for this many.
    tokens: int = 1
    # One second stands for this many. Unlike speed, it shortens sessions' pauses too.
    clock: float = 1.0

    @property
    def slo(self) -> Slo:
        return Slo(DEFAULT_SLO.ttft_s / self.clock, DEFAULT_SLO.tpot_s * self.tokens / self.clock)

    @property
    def timeout_s(self) -> float:
        return TIMEOUT_S / self.clock

    def workload(self, workload: Workload) -> Workload:
        if self == Scale():
            return workload
        if workload.block_tokens % self.tokens:
            raise BenchError(
                f"Blocks of {workload.block_tokens} tokens cannot be divided by {self.tokens}."
            )
        requests = [
            replace(
                request,
                prompt_tokens=math.ceil(request.prompt_tokens / self.tokens),
                output_tokens=math.ceil(request.output_tokens / self.tokens),
                arrival_s=None if request.arrival_s is None else request.arrival_s / self.clock,
                delay_s=request.delay_s / self.clock,
            )
            for request in workload.requests
        ]
        note = (
            f"Tokens are divided by {self.tokens} and times by {self.clock:g}; "
            "the SLO is scaled to match."
        )
        return Workload(
            workload.name, workload.block_tokens // self.tokens, requests, (*workload.notes, note)
        )

    def profile(self, profile: Profile) -> Profile:
        """An engine that the scaled workload loads as much as the full one loads `profile`.

        One step stands for `tokens` steps, so first tokens come somewhat later than in proportion.
        """
        per_token = self.tokens / self.clock
        return replace(
            profile,
            step_s=profile.step_s * per_token,
            prefill_token_s=profile.prefill_token_s * per_token,
            decode_context_s=profile.decode_context_s * per_token * self.tokens,
            attention_s=profile.attention_s * per_token * self.tokens,
            cache_tokens=profile.cache_tokens // self.tokens,
            context_tokens=profile.context_tokens // self.tokens,
            batch_tokens=max(1, profile.batch_tokens // self.tokens),
        )


def head(workload: Workload, requests: int | None) -> Workload:
    """The first rows. A request only ever follows an earlier one, so they stand alone."""
    return replace(workload, requests=workload.requests[:requests])


def cut_sessions(workload: Workload, pauses_s: float) -> Workload:
    """End each session after `pauses_s` of pauses, so that no straggler drags a run on."""
    requests: list[Request] = []
    # By index in the source: the new index, and the pauses so far.
    kept: dict[int, tuple[int, float]] = {}
    for index, request in enumerate(workload.requests):
        after, paused_s = None, 0.0
        if request.after is not None:
            after, paused_s = kept.get(request.after, (0, math.inf))
        if (paused_s := paused_s + request.delay_s) <= pauses_s:
            kept[index] = len(requests), paused_s
            requests.append(replace(request, after=after))
    note = f"Sessions end after {pauses_s:g} s of pauses, before scaling."
    return replace(workload, requests=requests, notes=(*workload.notes, note))
