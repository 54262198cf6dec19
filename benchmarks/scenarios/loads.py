"""The traffic that scenarios add to a workload. Times are in seconds, whatever the speed."""

from collections.abc import Iterable
from dataclasses import replace

from warmroute.benchmarks.generators import Author, Prompt
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.workload import Request, Workload
from warmroute.router.core.job import Mark

LIFETIME_S = 300.0
ADAPTER = "batch"
# A release takes this long to move all traffic to its new prompt.
ROLLOUT_S = 60.0


def at_speed(workload: Workload, speed: float) -> Workload:
    requests = [
        request
        if request.arrival_s is None
        else replace(request, arrival_s=request.arrival_s / speed)
        for request in workload.requests
    ]
    return replace(workload, requests=requests)


def span_s(setup: Setup) -> float:
    """Until the last session starts."""
    return max(request.arrival_s or 0.0 for request in setup.workload.requests)


def with_requests(setup: Setup, requests: Iterable[Request]) -> Setup:
    return replace(setup, workload=replace(setup.workload, requests=list(requests)))


def adding(setup: Setup, requests: Iterable[Request]) -> Setup:
    """The added requests must not follow any other."""
    return with_requests(setup, [*setup.workload.requests, *requests])


def _author(setup: Setup) -> Author:
    # Not the workload's own seed, which would draw the same blocks.
    return Author(f"scenario {setup.seed}", setup.workload.block_tokens)


def _question(author: Author, prefix: Prompt, arrival_s: float) -> Request:
    prompt = author.extend(prefix, author.size(150, 0.8, 2000))
    session = f"added-{prompt.blocks[-1]}"
    return Request(
        prompt.tokens, author.size(150, 0.8, 2000), prompt.blocks, arrival_s, session=session
    )


def leased_documents(setup: Setup) -> list[Request]:
    """Documents that fill a third of the fleet's cache, each asked about within every lifetime."""
    author, requests, end_s = _author(setup), [], span_s(setup)
    left = setup.workers * setup.profile.cache_tokens // 3
    while left > 1024:
        document = author.extend(Prompt(), min(1024 + author.size(7000, 0.8, 60_000), left))
        left -= document.tokens
        marks, now_s = [Mark(document.tokens, LIFETIME_S)], author.uniform(0, LIFETIME_S / 2)
        session = f"document-{left}"
        while now_s < end_s:
            question = _question(author, document, now_s)
            requests.append(replace(question, marks=marks, session=session))
            now_s += author.uniform(0.1, 0.95) * LIFETIME_S
    return requests


def rollout(setup: Setup, start_s: float, end_s: float) -> list[Request]:
    """An application with one long prompt, which a release replaces from `start_s` on."""
    author = _author(setup)
    old, new = (author.extend(Prompt(), 32_000) for _ in range(2))
    return [
        _question(author, new if author.random() < (now_s - start_s) / ROLLOUT_S else old, now_s)
        for now_s in author.starts_s(2.0 * setup.workers, end_s)
    ]


def assistants(setup: Setup, end_s: float) -> list[Request]:
    """Four applications, each with one long prompt."""
    author = _author(setup)
    prompts = [author.extend(Prompt(), tokens) for tokens in (24_000, 32_000, 16_000, 28_000)]
    return [
        _question(author, author.popular(prompts), now_s)
        for now_s in author.starts_s(3.0 * setup.workers, end_s)
    ]


def unshared(setup: Setup, tokens_per_s: float, start_s: float, end_s: float) -> list[Request]:
    """A batch job over documents that are each read once."""
    author, requests, now_s = _author(setup), [], start_s
    author.seed(f"{setup.seed} {start_s}")
    while now_s < end_s:
        requests.append(
            _question(author, author.extend(Prompt(), author.size(6000, 1, 100_000)), now_s)
        )
        now_s += requests[-1].prompt_tokens / tokens_per_s
    return requests
