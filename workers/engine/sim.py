"""The executor that runs no model, and takes the time that a GPU would."""

import asyncio
import time
from typing import cast

from warmroute.workers.engine.batcher import Sequence, Step
from warmroute.workers.engine.generation import Generation, Tokenizer
from warmroute.workers.engine.profile import Profile

_ANSWER = " This answer is simulated: the engine takes a GPU's time but runs no model."
# Timers fire late. Up to this much of a step's overrun is taken out of the next one.
_MAX_CATCH_UP_S = 0.002


class SimExecutor:
    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self.profile = profile
        self._answer = tokenizer.text_tokens(_ANSWER, add_special_tokens=False)
        self._free_at_s = 0.0

    async def run(self, step: Step) -> dict[Sequence, int]:
        now_s = time.monotonic()
        started_s = self._free_at_s if now_s - self._free_at_s < _MAX_CATCH_UP_S else now_s
        self._free_at_s = started_s + step.duration_s(self.profile)
        await asyncio.sleep(self._free_at_s - now_s)
        sequences = [*step.decodes, *(chunk.sequence for chunk in step.prefills)]
        return {sequence: self._next_token(cast(Generation, sequence)) for sequence in sequences}

    def _next_token(self, generation: Generation) -> int:
        rounds, position = divmod(generation.output_tokens, len(self._answer))
        # A load test sets max_tokens and means it; anyone else would wait for a context's worth.
        if rounds and generation.open_ended and generation.stop_tokens:
            return min(generation.stop_tokens)
        return self._answer[position]
