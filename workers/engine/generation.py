"""What the parts of the built-in engine pass between them."""

import asyncio
import random
from collections import abc
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmroute.workers.engine.batcher import Sequence, Step
from warmroute.workers.engine.profile import Profile


class Tokenizer(Protocol):
    @property
    def vocabulary_size(self) -> int: ...
    @property
    def eos_tokens(self) -> frozenset[int]: ...
    def chat_tokens(self, body: abc.Mapping[str, Any]) -> abc.Sequence[int]: ...
    def text_tokens(self, text: str, add_special_tokens: bool = True) -> abc.Sequence[int]: ...
    def decode(self, tokens: abc.Sequence[int]) -> str: ...


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Sequence):
    """A request as the engine runs it."""

    # The prompt, then the output so far.
    tokens: list[int]
    adapter: str | None
    salt: str | None
    session_id: str | None
    # Whether the blocks that it hits are published as stores.
    reports_hits: bool
    stop_tokens: frozenset[int]
    # Whether the client left the length of the output to the model.
    open_ended: bool
    temperature: float
    top_p: float
    randomness: random.Random
    # Each new token, and whether it is the last. None if the engine failed.
    output: asyncio.Queue[tuple[int, bool] | None] = field(default_factory=asyncio.Queue)


class Executor(Protocol):
    profile: Profile

    async def run(self, step: Step) -> dict[Sequence, int]:
        """Computes a step. Returns the next token of at least each sequence that has caught up."""
        ...
