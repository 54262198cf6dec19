"""Replays a workload against a live endpoint, on the workload's own schedule."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from warmroute.benchmarks.endpoint import Answer, Endpoint, RequestFailed
from warmroute.benchmarks.prompts import PromptWriter
from warmroute.benchmarks.results import Outcome
from warmroute.benchmarks.workload import Request, Workload


@dataclass
class Replay:
    # In the workload's order.
    outcomes: list[Outcome] = field(default_factory=list)
    answers: list[tuple[Request, Answer]] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    # The sum, over requests, of how late this process sent them.
    late_s: float = 0.0

    def notes(self) -> list[str]:
        """Ways in which the run was not what the workload asked for."""
        notes = [f"{count:,} failed: {cause}." for cause, count in self.failures.most_common()]
        if self.answers and all(answer.cached_tokens is None for _, answer in self.answers):
            notes.append(
                "The server reported no cached tokens, so hit share reads 0. "
                "vLLM needs --enable-prompt-tokens-details."
            )
        if short := sum(a.output_tokens < r.output_tokens for r, a in self.answers):
            notes.append(f"{short:,} answers ended before their intended length.")
        meant = sum(r.prompt_tokens for r, _ in self.answers)
        counted = sum(a.prompt_tokens or r.prompt_tokens for r, a in self.answers)
        if abs(counted - meant) > 0.05 * meant:
            notes.append(f"The server counted {counted / meant:.2f} times the intended tokens.")
        if self.late_s > 0.1 * sum(outcome.ttft_s for outcome in self.outcomes):
            late_ms = 1000 * self.late_s / len(self.outcomes)
            notes.append(
                f"The load generator ran {late_ms:.0f} ms late on average, which TTFT includes."
            )
        return notes


async def replay(
    workload: Workload,
    endpoint: Endpoint,
    *,
    speed: float,
    timeout_s: float,
    on_done: Callable[[], None],
) -> Replay:
    """An open loop: a slow server delays only the later turns of the sessions it holds up."""
    requests = workload.requests
    writer = PromptWriter(workload)
    result = Replay()
    outcomes: dict[int, Outcome] = {}
    followers = defaultdict(list)
    for index, request in enumerate(requests):
        followers[request.after].append(index)
    openers = sorted(((requests[i].arrival_s or 0.0) / speed, i) for i in followers.pop(None))

    def now_s() -> float:
        return time.monotonic() - start_s

    async def send(index: int, arrival_s: float) -> None:
        request = requests[index]
        await asyncio.sleep(arrival_s - now_s())
        turns = writer.turns(request)
        result.late_s += now_s() - arrival_s
        try:
            answer = await endpoint.ask(turns, request.output_tokens, timeout_s)
        except RequestFailed as error:
            result.failures[error.cause] += 1
            outcomes[index] = Outcome.failure(request, arrival_s, timeout_s)
        else:
            result.answers.append((request, answer))
            outcomes[index] = Outcome(
                # Hits are a share of the prompt as the server counted it, template included.
                replace(request, prompt_tokens=answer.prompt_tokens or request.prompt_tokens),
                arrival_s,
                answer.worker,
                answer.cached_tokens or 0,
                # From when it was due, so that a stall here cannot hide a stall there.
                answer.first_token_at_s - start_s - arrival_s,
                answer.tpot_s,
                failed=False,
            )
        on_done()
        for follower in followers.pop(index, ()):
            tasks.create_task(send(follower, now_s() + requests[follower].delay_s))

    start_s = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for arrival_s, index in openers:
            await asyncio.sleep(arrival_s - now_s())
            tasks.create_task(send(index, arrival_s))
    result.outcomes = [outcomes[index] for index in range(len(requests))]
    return result
