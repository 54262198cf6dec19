"""From a finding and the engine's count to the reason that a client is told."""

from typing import get_args

from warmroute.router.core.outline import Change, Finding, Loss

HEADER = b"x-warmroute-cache"
HIT, FIRST_SIGHT = "hit", "first_sight"
REASONS: tuple[str, ...] = (HIT, *get_args(Change), *get_args(Loss))


def shortfall(finding: Finding, cached_tokens: int) -> tuple[int, int]:
    """Of the tokens that were computed, those that the fleet lost and those that a change cost."""
    known_tokens = max(finding.seen_tokens, cached_tokens)
    reusable_tokens = finding.difference.reusable_tokens if finding.difference else 0
    return known_tokens - cached_tokens, max(reusable_tokens - known_tokens, 0)


def verdict(finding: Finding, cached_tokens: int) -> tuple[str, int]:
    """The one reason that accounts for most, and the tokens that it cost."""
    lost_tokens, changed_tokens = shortfall(finding, cached_tokens)
    if changed_tokens > lost_tokens:
        assert finding.difference and finding.difference.change
        return finding.difference.change, changed_tokens
    if finding.prompt_tokens <= finding.block_size and not cached_tokens:
        return "too_short", finding.prompt_tokens
    # Sharing a template's opening with another prompt does not make one familiar.
    known_tokens = cached_tokens + lost_tokens
    new_tokens = finding.prompt_tokens - known_tokens
    if not known_tokens or (new_tokens > known_tokens and not finding.follows):
        return FIRST_SIGHT, new_tokens
    return (finding.loss, lost_tokens) if lost_tokens else (HIT, 0)


def set_reason(
    headers: list[tuple[bytes, bytes]], finding: Finding | None, cached_tokens: int | None
) -> None:
    """Puts the reason in a reply's headers, in place of any earlier one."""
    if finding is None or cached_tokens is None:
        return
    reason, tokens = verdict(finding, cached_tokens)
    value = reason.encode()
    if reason == "message_changed" and finding.difference:
        value += b"; message=%d" % finding.difference.message
    if tokens:
        value += b"; missed_tokens=%d" % tokens
    for at, (name, _) in enumerate(headers):
        if name == HEADER:
            headers[at] = HEADER, value
            return
    headers.append((HEADER, value))
