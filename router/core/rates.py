"""How long things take, learned from the requests that have ended.

Prefill is measured in *work*: the tokens that would take as long at the start of a prompt. The
model fixes how work grows, so the fleet learns that together. Each worker learns only its pace.
"""

from dataclasses import dataclass
from math import exp, log

# The weight of one request, once there have been enough of them.
_STEP = 0.02
# A stall or a first compilation must not carry an estimate away.
_MAX_LOG_ERROR = 1.0
_FIRST_EVIDENCE = 0.1
# Paces this close to the fleet's are taken for noise.
_SAME_PACE = 1.15
# Each sample makes a slow pace credible for the length of this many more replies.
_CREDIT_REPLIES = 10


@dataclass(slots=True)
class Mean:
    """A moving mean, whose starting guess yields wholly to the first sample."""

    value: float
    samples: int = 0

    def add(self, sample: float) -> None:
        self.samples += 1
        self.value += (sample - self.value) * max(1 / self.samples, _STEP)


@dataclass(slots=True)
class Pace:
    """Seconds for each token of work."""

    token_s: float = 32e-6
    evidence: float = 0.0
    learned_s: float = 0.0

    def learn(self, log_error: float, weight: float) -> None:
        self.evidence += weight
        self.token_s *= exp(log_error * weight * max(1 / self.evidence, 2 * _STEP))


class Rates:
    def __init__(self) -> None:
        # Of the fleet as a whole, and so of a worker that has just joined.
        self.pace = Pace()
        # What any request costs, however short: the trip there and back, and a step.
        self.fixed_work = 500.0
        # What each token of context adds to the work of a token that follows it.
        self.attention = 1 / 30_000
        self.decode_s = Mean(1.0)
        self.output_tokens = Mean(256.0)
        # The steps that a reply takes, times the part of a cache that it holds meanwhile.
        self.full_steps = Mean(1.0)
        self.request_work = Mean(1000.0)

    @property
    def step_share(self) -> float:
        """The part of an engine's time that would go to steps' fixed costs, were it always full."""
        step_work = self.full_steps.value * self.fixed_work
        return step_work / (step_work + self.request_work.value)

    def work(self, cached_tokens: int, prompt_tokens: int) -> float:
        """What computing a prompt's uncached tail takes."""
        mean_context = (cached_tokens + prompt_tokens) / 2
        return (prompt_tokens - cached_tokens) * (1 + self.attention * mean_context)

    def idle_token_s(self, pace: Pace, now_s: float) -> float:
        """The pace by which to choose an idle worker. One that seems slow gets no requests, and so
        no chance to prove otherwise, unless its reputation fades."""
        fleet_s = self.pace.token_s
        fades_s = pace.learned_s + _CREDIT_REPLIES * pace.evidence * self.decode_s.value
        is_slow = pace.token_s > _SAME_PACE * fleet_s and now_s < fades_s
        is_fast = pace.evidence and _SAME_PACE * pace.token_s < fleet_s
        return pace.token_s if is_slow or is_fast else fleet_s

    def learn_prefill(
        self, pace: Pace, cached_tokens: int, prompt_tokens: int, other_work: float, took_s: float
    ) -> None:
        """`other_work` was done in the same time, such as for the requests ahead of this one."""
        own = self.work(cached_tokens, prompt_tokens)
        total = self.fixed_work + own + other_work
        if not pace.evidence:
            pace.token_s, pace.evidence = took_s / total, _FIRST_EVIDENCE
            if not self.pace.evidence:
                self.pace = Pace(pace.token_s, pace.evidence)
            return
        # Each term answers for the error by its part of the whole.
        found = log(took_s / (total * pace.token_s))
        error = min(max(found, -_MAX_LOG_ERROR), _MAX_LOG_ERROR)
        fixed_part = self.fixed_work / total
        attention_part = (own - (prompt_tokens - cached_tokens)) / total
        pace.learn(min(found, error) if pace.evidence == _FIRST_EVIDENCE else error, 1 - fixed_part)
        self.pace.learn(log(pace.token_s / self.pace.token_s), 1 - fixed_part)
        # The bounds keep the terms from drifting apart under prompts that are all of one length.
        self.fixed_work = min(max(self.fixed_work * exp(5 * _STEP * error * fixed_part), 1), 1e6)
        self.attention = min(self.attention * exp(5 * _STEP * error * attention_part), 1e-2)
