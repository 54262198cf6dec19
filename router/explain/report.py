"""From logs to what `warmroute explain` says of them."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO

from warmroute.router.explain.causes import OF_RULES, VAGUE, WORDS, Cause
from warmroute.router.explain.examples import Example, example
from warmroute.router.explain.ledger import Loss
from warmroute.router.explain.lines import LogError
from warmroute.router.explain.pieces import BYTES_PER_TOKEN, MEDIA_FILLING, text_start
from warmroute.router.explain.replay import EXAMINED_IN_FULL, Replay
from warmroute.router.explain.spool import Spool
from warmroute.router.money.bill import Bill, Money
from warmroute.router.money.prices import Overrides

_PROGRESS_STEP = 256
# The part of a log's prompt tokens that a cause must lose to be reported. It is less for a clear
# cause that keeps coming back, as in one small application among several.
_LEAST_SHARE, _LEAST_VAGUE_SHARE, _LEAST_REPEATED_SHARE = 0.02, 0.05, 0.002
_LEAST_REQUESTS, _LEAST_VAGUE_REQUESTS, _REPEATED_REQUESTS = 3, 5, 20

_ODDITIES = {
    "bad": "Bad lines skipped: {count:,}. The first: {first}",
    "other": "Rows left out, as they hold no request for text: {count:,}. The first: {first}.",
    "untimed": "Requests with no time, taken to follow the one before at once: {count:,}.",
    "small time": "Times too small for Unix times are read as seconds; --time-unit changes that.",
    "partial": "Requests that use history or a cache kept on the server, which is not counted: "
    "{count:,}. The first: {first}.",
}


@dataclass(frozen=True)
class Options:
    # Whose rules apply. None tells it from each request.
    provider: str | None = None
    count_tokens: Callable[[str], int] | None = None
    prices: Overrides = field(default_factory=Overrides)
    small_time_s: float | None = None
    skips_bad_lines: bool = False


@dataclass(frozen=True)
class Finding:
    cause: Cause
    summary: str
    fix: str
    lost_tokens: int
    hidden_tokens: int
    requests: int
    example: Example
    # With this fix alone: under the provider's rules, and in a plain prefix cache.
    hit_share: float
    prefix_cache_hit_share: float
    hit_share_with_fixes_above: float


@dataclass(frozen=True)
class Report:
    requests: int
    prompt_tokens: int
    tokens_are_estimated: bool
    # How many requests each one's rules were applied to, the most first.
    providers: dict[str, int]
    hit_share: float
    prefix_cache_hit_share: float
    # By the usage in the log, where it has any.
    logged_hit_share: float | None
    expired_tokens: int
    findings: list[Finding]
    hit_share_with_all_fixes: float
    prefix_cache_hit_share_with_all_fixes: float
    cost_with_all_fixes: float
    # Only for two requests.
    first_difference: Example | None
    money: Money
    notes: list[str]


def explain(
    logs: Iterable[tuple[str, IO[bytes]]],
    options: Options,
    on_progress: Callable[[int, int], None] = lambda replayed, requests: None,
) -> Report:
    """Takes each log's name and bytes. Raises LogError."""
    with tempfile.TemporaryFile(buffering=1 << 20) as file:
        spool = Spool(file, options.provider, options.small_time_s)
        for name, log in logs:
            spool.read(log, name, options.skips_bad_lines)
        if not spool:
            raise LogError(
                f"{', '.join(spool.names)} holds no requests. A row needs `messages`, `input`, "
                "`contents` or `prompt`: bare, or under a key such as `body` or `request`."
            )
        bill = Bill(options.prices, is_timed=spool.oddities["untimed"] < len(spool))
        replay = Replay(spool, bill, _sizer(options.count_tokens) if options.count_tokens else len)
        order = spool.in_order()
        for count, number in enumerate(order):
            if not count % _PROGRESS_STEP:
                on_progress(count, len(order))
            replay.step(number)
        pair = example(spool, spool[order[1]], spool[order[0]]) if len(spool) == 2 else None
        return _report(spool, replay, bill, pair, options)


def _sizer(count_tokens: Callable[[str], int]) -> Callable[[bytes], int]:
    @lru_cache(maxsize=8192)
    def size(piece: bytes) -> int:
        if piece.endswith(MEDIA_FILLING):
            return len(piece)
        start = text_start(piece)
        return start + BYTES_PER_TOKEN * count_tokens(piece[start:].decode(errors="replace"))

    return size


def _report(
    spool: Spool, replay: Replay, bill: Bill, pair: Example | None, options: Options
) -> Report:
    ledger, findings = replay.ledger, _findings(replay, len(spool))
    money = bill.money()
    is_estimated = not options.count_tokens and replay.counted_requests < len(spool)
    notes = [
        _ODDITIES[oddity].format(count=count, first=spool.first_odd[oddity])
        for oddity, count in spool.oddities.items()
    ]
    if is_estimated:
        notes.append(
            f"Tokens are estimated at {BYTES_PER_TOKEN} bytes each, where the log has no count. "
            "Give --tokenizer to count them."
        )
    if replay.misses > EXAMINED_IN_FULL:
        notes.append("The findings' figures are from a random sample of the misses.")
    if replay.cache.nodes.has_forgotten:
        notes.append("To bound memory, prefixes that long went unused were forgotten.")
    logged = replay.logged_tokens and replay.logged_cached_tokens / replay.logged_tokens
    now, fixed = ledger.shares(), ledger.shares([finding.cause for finding in findings])
    return Report(
        requests=len(spool),
        prompt_tokens=round(ledger.prompt_tokens),
        tokens_are_estimated=is_estimated,
        providers=dict(replay.providers.most_common()),
        hit_share=round(now.at_provider, 4),
        prefix_cache_hit_share=round(now.in_prefix_cache, 4),
        logged_hit_share=round(logged, 4) if replay.logged_tokens else None,
        expired_tokens=round(replay.expired_tokens),
        findings=findings,
        hit_share_with_all_fixes=round(fixed.at_provider, 4),
        prefix_cache_hit_share_with_all_fixes=round(fixed.in_prefix_cache, 4),
        cost_with_all_fixes=(
            bill.cost_at(fixed.prompt_tokens, fixed.at_provider) if findings else money.logged_cost
        ),
        first_difference=pair,
        money=money,
        notes=notes,
    )


def _findings(replay: Replay, requests: int) -> list[Finding]:
    ledger = replay.ledger

    def matters(cause: Cause, loss: Loss) -> bool:
        share = (loss.lost + loss.hidden) / ledger.prompt_tokens
        if requests == 2:
            return share > 0
        if cause in OF_RULES:
            return share >= _LEAST_VAGUE_SHARE
        if cause not in replay.in_conversation:
            # It may be what tells a few applications apart, and each then pays for it only once.
            if loss.requests < min(
                _LEAST_VAGUE_REQUESTS if cause in VAGUE else _LEAST_REQUESTS, requests / 2
            ):
                return False
            if cause in VAGUE:
                return share >= _LEAST_VAGUE_SHARE
        is_repeated = loss.requests >= _REPEATED_REQUESTS
        return share >= (_LEAST_REPEATED_SHARE if is_repeated else _LEAST_SHARE)

    losses = {cause: loss for cause, loss in ledger.losses().items() if matters(cause, loss)}
    ranked = sorted(losses, key=lambda cause: (-losses[cause].lost, -losses[cause].hidden))
    findings = []
    for count, cause in enumerate(ranked, 1):
        loss, alone = losses[cause], ledger.shares([cause])
        findings.append(
            Finding(
                cause,
                *WORDS[cause],
                lost_tokens=round(loss.lost),
                hidden_tokens=round(loss.hidden),
                requests=min(requests, round(loss.requests)),
                example=replay.example(cause),
                hit_share=round(alone.at_provider, 4),
                prefix_cache_hit_share=round(alone.in_prefix_cache, 4),
                hit_share_with_fixes_above=round(ledger.shares(ranked[:count]).at_provider, 4),
            )
        )
    return findings
