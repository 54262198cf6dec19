"""Seeded workloads of five common shapes.

Each grows with the fleet, and its rate is set so that speed 1 is close to what good routing can
carry under the default profile. Sizes and pauses are log-normal, as they are in recorded traffic.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmroute.benchmarks.workload import Request, Workload

BLOCK_TOKENS = 256


class Prompt(NamedTuple):
    tokens: int = 0
    blocks: tuple[int, ...] = ()


class Author(random.Random):
    """Draws prompts and collects the requests that send them."""

    def __init__(self, seed: int | str, block_tokens: int = BLOCK_TOKENS) -> None:
        super().__init__(seed)
        self._block_tokens = block_tokens
        self.requests: list[Request] = []

    def spread(self, median: float, sigma: float, most: float) -> float:
        return min(most, self.lognormvariate(math.log(median), sigma))

    def size(self, median: float, sigma: float, most: int) -> int:
        return math.ceil(self.spread(median, sigma, most))

    def popular(self, prompts: list[Prompt]) -> Prompt:
        """One of `prompts`, by Zipf's law."""
        return self.choices(prompts, [1 / rank for rank in range(1, len(prompts) + 1)])[0]

    def starts_s(self, rate_per_s: float, window_s: float) -> Iterator[float]:
        now_s = 0.0
        while now_s < window_s:
            yield now_s
            now_s += self.expovariate(rate_per_s)

    def extend(self, prompt: Prompt, new_tokens: int) -> Prompt:
        tokens, size = prompt.tokens + new_tokens, self._block_tokens
        kept = prompt.blocks[: prompt.tokens // size]
        fresh = (self.getrandbits(64) for _ in range(len(kept), math.ceil(tokens / size)))
        return Prompt(tokens, (*kept, *fresh))

    def begin(self, prompt: Prompt, output_tokens: int, arrival_s: float) -> None:
        session = f"session-{len(self.requests)}"
        self.requests.append(
            Request(prompt.tokens, output_tokens, prompt.blocks, arrival_s, session=session)
        )

    def follow(self, prompt: Prompt, output_tokens: int, delay_s: float) -> None:
        after, session = len(self.requests) - 1, self.requests[-1].session
        self.requests.append(
            Request(prompt.tokens, output_tokens, prompt.blocks, None, after, delay_s, session)
        )

    def history(self) -> Prompt:
        """The latest request's prompt, followed by its answer."""
        latest = self.requests[-1]
        prompt = Prompt(latest.prompt_tokens, tuple(latest.blocks))
        return self.extend(prompt, latest.output_tokens)


def _chat(author: Author, workers: int) -> None:
    """People talk to a few assistants, think between turns, and sometimes paste a file."""
    systems = [author.extend(Prompt(), author.size(1200, 0.7, 6000)) for _ in range(6)]

    def message() -> int:
        pasted = author.random() < 0.2
        return author.size(5000, 1.0, 60_000) if pasted else author.size(100, 1.1, 3000)

    for start_s in author.starts_s(0.72 * workers, 400):
        prompt = author.extend(author.popular(systems), message())
        author.begin(prompt, author.size(280, 0.8, 3000), start_s)
        while author.random() < 0.78 and prompt.tokens < 60_000:
            prompt = author.extend(author.history(), message())
            author.follow(prompt, author.size(280, 0.8, 3000), author.spread(15, 0.9, 300))


def _agents(author: Author, workers: int) -> None:
    """Tool loops: long, growing contexts, quick returns, and a compaction when they fill up."""
    harnesses = [author.extend(Prompt(), author.size(11_000, 0.3, 24_000)) for _ in range(3)]
    for start_s in author.starts_s(0.016 * workers, 2000):
        opening = author.extend(author.popular(harnesses), author.size(6000, 0.9, 40_000))
        author.begin(opening, author.size(200, 1.0, 6000), start_s)
        for _ in range(author.size(26, 0.7, 120)):
            prompt = author.extend(author.history(), author.size(900, 1.3, 25_000))
            if prompt.tokens > 120_000:
                prompt = author.extend(opening, author.size(4000, 0.4, 10_000))
            waits_for_person = author.random() < 0.12
            pause_s = author.spread(50, 0.8, 300) if waits_for_person else author.spread(2, 1, 60)
            author.follow(prompt, author.size(200, 1.0, 6000), pause_s)


def _documents(author: Author, workers: int) -> None:
    """Independent questions about a library of long documents, too large for the fleet's cache."""
    system = author.extend(Prompt(), 600)
    library = [
        author.extend(system, author.size(18_000, 0.7, 100_000)) for _ in range(40 * workers)
    ]
    for start_s in author.starts_s(1.7 * workers, 600):
        prompt = author.extend(author.popular(library), author.size(60, 0.7, 1000))
        author.begin(prompt, author.size(150, 0.7, 1500), start_s)


def _hot_prompt(author: Author, workers: int) -> None:
    """One long system prompt, in more demand than any one worker can meet."""
    system = author.extend(Prompt(), 12_000)
    for start_s in author.starts_s(5.5 * workers, 200):
        prompt = author.extend(system, author.size(400, 1.1, 12_000))
        author.begin(prompt, author.size(150, 0.8, 2000), start_s)


def _no_reuse(author: Author, workers: int) -> None:
    """Nothing is shared, so only balance can help."""
    for start_s in author.starts_s(2.35 * workers, 400):
        prompt = author.extend(Prompt(), author.size(3500, 1.1, 100_000))
        author.begin(prompt, author.size(220, 0.8, 3000), start_s)


GENERATORS: dict[str, Callable[[Author, int], None]] = {
    "chat": _chat,
    "agents": _agents,
    "documents": _documents,
    "hot-prompt": _hot_prompt,
    "no-reuse": _no_reuse,
}


def generate(name: str, workers: int = 8, seed: int = 0) -> Workload:
    author = Author(seed)
    GENERATORS[name](author, workers)
    return Workload(name, BLOCK_TOKENS, author.requests)
