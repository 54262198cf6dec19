"""Prompts as digests: conversations behind shared system prompts, documents, and one-offs."""

from array import array
from dataclasses import dataclass
from math import log
from random import Random

from warmroute.router.core.job import Job, Share

BLOCK_TOKENS = 16
CACHE_TOKENS = 430_000
_SYSTEM_PROMPTS = 20
_LONGEST_BLOCKS = 100_000 // BLOCK_TOKENS
_TEXT_BYTES_A_TOKEN = 4
_TENANTS = [Share(name) for name in "abc"]


@dataclass(frozen=True, slots=True)
class _Prefix:
    digests: "array[int]"
    home_key: int


class Traffic:
    def __init__(self, workers: int, mean_tokens: int) -> None:
        self.random = Random(0)
        self._mean_blocks = mean_tokens / BLOCK_TOKENS
        self._systems = [self.blocks(self._length(0.25)) for _ in range(_SYSTEM_PROMPTS)]
        # What later prompts go on from: about a third of what the fleet can hold.
        self._most_recent = workers * CACHE_TOKENS // mean_tokens // 3 + 1
        self._recent: list[_Prefix] = []

    def blocks(self, count: int) -> "array[int]":
        return array("Q", self.random.randbytes(8 * count))

    def job(self) -> Job:
        random, recent, kind = self.random, self._recent, self.random.random()
        if kind < 0.5 and recent:
            index = random.randrange(len(recent))
            prefix = recent[index]
            home_key, digests = prefix.home_key, prefix.digests + self.blocks(self._length(0.1))
            # A conversation grows, where a document is only asked about again.
            if kind < 0.35 and len(digests) < _LONGEST_BLOCKS:
                recent[index] = _Prefix(digests, home_key)
        else:
            system = self._systems[int(_SYSTEM_PROMPTS * random.random() ** 3)]
            home_key, digests = random.getrandbits(64), self.blocks(self._length(0.75))
            digests = system + digests if kind < 0.85 else digests
            if len(recent) < self._most_recent:
                recent.append(_Prefix(digests, home_key))
            else:
                recent[random.randrange(len(recent))] = _Prefix(digests, home_key)
        tokens = len(digests) * BLOCK_TOKENS + 5
        return Job(
            tokens,
            {BLOCK_TOKENS: digests[:]},
            home_key,
            streams=random.random() < 0.8,
            body_bytes=_TEXT_BYTES_A_TOKEN * tokens,
            share=random.choice(_TENANTS),
            content=b"x" * (_TEXT_BYTES_A_TOKEN * tokens),
        )

    def _length(self, part: float) -> int:
        """In blocks. Its mean is that part of the mean prompt."""
        blocks = self.random.lognormvariate(log(part * self._mean_blocks) - 0.5, 1)
        return min(int(blocks) + 1, _LONGEST_BLOCKS)
