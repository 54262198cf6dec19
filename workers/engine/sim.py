"""The executor that runs no model, and takes the time that a GPU would."""

import asyncio
import time
from typing import cast

from warmroute.workers.engine.batcher import Sequence, Step
from warmroute.workers.engine.generation import Generation, Tokenizer
from warmroute.workers.engine.profile import Profile

_ANSWER = " This answer is simulated: the engine takes a GPU's time but runs no model."
# What follows the answer, in an order that does not repeat.
_WORDS = " red blue green gold north south east west rain snow wind fire stone wood iron glass"
# Timers fire late. Up to this much of a step's overrun is taken out of the next one.
_MAX_CATCH_UP_S = 0.002


class SimExecutor:
    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self.profile = profile
        self._answer = list(tokenizer.text_tokens(_ANSWER, add_special_tokens=False))
        # By token, the lengths of the answer's openings that end with it.
        self._openings: dict[int, list[int]] = {}
        for at, token in enumerate(self._answer):
            self._openings.setdefault(token, []).insert(0, at + 1)
        self._words = tokenizer.text_tokens(_WORDS, add_special_tokens=False)
        self._free_at_s = 0.0

    async def run(self, step: Step) -> dict[Sequence, int]:
        now_s = time.monotonic()
        started_s = self._free_at_s if now_s - self._free_at_s < _MAX_CATCH_UP_S else now_s
        self._free_at_s = started_s + step.duration_s(self.profile)
        await asyncio.sleep(self._free_at_s - now_s)
        sequences = [*step.decodes, *(chunk.sequence for chunk in step.prefills)]
        return {sequence: self._next_token(cast(Generation, sequence)) for sequence in sequences}

    def _next_token(self, generation: Generation) -> int:
        """Depends on the context alone, as a model's would, so a reply can be continued."""
        tokens, answer, words = generation.tokens, self._answer, self._words
        lengths = self._openings.get(tokens[-1], ())
        if said := next((length for length in lengths if tokens[-length:] == answer[:length]), 0):
            if said < len(answer):
                return answer[said]
            # A load test sets max_tokens and means it; anyone else would wait for a whole context.
            if generation.open_ended and generation.stop_tokens:
                return min(generation.stop_tokens)
        elif not (tokens[-1] in words and len(tokens) > 1 and tokens[-2] in (answer[-1], *words)):
            return answer[0]
        return words[hash((len(tokens), tokens[-1], tokens[-2])) % len(words)]
