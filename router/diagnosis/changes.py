"""Tells which earlier prompt a new one is a changed form of, and what has changed."""

from array import array

from warmroute.router.core.outline import HASH_BYTES, Difference, Finding, Outline
from warmroute.router.core.residency import reusable_tokens
from warmroute.router.diagnosis.history import History, Record

# A prompt ends with the opening of the reply, which the next turn may spell otherwise.
_LEAST_LOST_TOKENS = 32
# A resemblance explains a miss only if it accounts for this part of it.
_LEAST_PART = 0.25


def examine(history: History, record: Record, digests: bytes) -> Record | None:
    """Fills in a new record's finding, and adds it to the history. Returns the latest prompt with
    the longest prefix in common."""
    outline, finding = record.outline, record.finding
    blocks, previous = history.take(digests)
    if previous:
        tokens = blocks * record.digested_tokens * HASH_BYTES // len(digests)
        size = finding.block_size
        finding.seen_tokens = reusable_tokens(tokens // size, size, finding.prompt_tokens)
        if not previous.computed:
            finding.seen_tokens = min(finding.seen_tokens, previous.finding.seen_tokens)
        finding.follows = previous.computed and _follows(previous, record)
        if finding.follows and finding.prompt_tokens > previous.finding.prompt_tokens:
            record.shared_digest = previous.shared_digest
            record.shared_tokens = previous.shared_tokens
        else:
            record.shared_digest = memoryview(digests).cast("Q")[blocks - 1]
            record.shared_tokens = tokens
    if not finding.follows:
        finding.difference = _likeliest_change(history, record, previous)
    elif previous and _is_rendered_otherwise(previous, record):
        finding.difference = difference(previous, record)
    if outline.compared_reply and (compared := history.get(outline.compared_reply)):
        finding.comparison = difference(compared, record)
    record.tail = digests
    history.add(record)
    return previous


def difference(earlier: Record, record: Record) -> Difference:
    old, new, finding = earlier.outline, record.outline, record.finding
    size = finding.block_size
    tokens = min(earlier.finding.prompt_tokens, finding.prompt_tokens - 1) // size * size
    if earlier.model != record.model:
        return Difference("model_changed", tokens)
    if old.tools != new.tools:
        return Difference("tools_changed", tokens)
    if _system(old) != _system(new):
        return Difference("system_changed", tokens)
    if not (new.messages.startswith(old.messages) or old.messages.startswith(new.messages)):
        return Difference("message_changed", tokens, _first_change(old, new))
    if old.messages and _is_rendered_otherwise(earlier, record):
        effort_changed = old.reasoning_effort != new.reasoning_effort
        return Difference("template_changed", tokens, effort_changed=effort_changed)
    return Difference(None, tokens)


def _follows(earlier: Record, record: Record) -> bool:
    old, new = earlier.outline, record.outline
    if not new.messages:
        return not earlier.tail
    return (
        len(old.messages) > old.system_count * HASH_BYTES
        and new.messages.startswith(old.messages)
        and old.tools == new.tools
    )


def _is_rendered_otherwise(earlier: Record, record: Record) -> bool:
    """For prompts that begin with the same messages."""
    lost_tokens = min(earlier.digested_tokens, record.digested_tokens) - record.finding.seen_tokens
    return earlier.computed and lost_tokens >= _LEAST_LOST_TOKENS + record.finding.block_size


def _likeliest_change(
    history: History, record: Record, previous: Record | None
) -> Difference | None:
    outline, finding = record.outline, record.finding
    earlier = history.continued(outline)
    if earlier is None and previous and _is_rewritten(previous.outline, outline):
        earlier = previous
    if earlier:
        found = difference(earlier, record)
        if found.change and found.reusable_tokens - finding.seen_tokens >= _LEAST_LOST_TOKENS:
            return found
    for earlier in history.resembling(outline):
        tokens = min(earlier.outline.opening_tokens, outline.opening_tokens)
        if _explains(finding, tokens):
            change = difference(earlier, record).change
            # Other messages behind the same opening are another conversation.
            if change in ("model_changed", "tools_changed", "system_changed"):
                return Difference(change, min(tokens, finding.prompt_tokens - 1))
    return None


def _explains(finding: Finding, reusable_tokens: int) -> bool:
    """`reusable_tokens` is an estimate, so a small loss may be only its error."""
    whole_tokens = max(reusable_tokens, finding.prompt_tokens - finding.seen_tokens)
    least_tokens = max(_LEAST_PART * whole_tokens, _LEAST_LOST_TOKENS, finding.block_size)
    return reusable_tokens - finding.seen_tokens >= least_tokens


def _is_rewritten(old: Outline, new: Outline) -> bool:
    """Whether a conversation has gone on with another past. One that only starts like another, as
    behind shared examples, neither grows nor ends as that one did."""
    same_bytes = (old.system_count + 1) * HASH_BYTES
    return old.messages[:same_bytes] == new.messages[:same_bytes] and (
        len(new.messages) > len(old.messages) or new.messages.endswith(old.messages[-HASH_BYTES:])
    )


def _system(outline: Outline) -> bytes:
    return outline.messages[: outline.system_count * HASH_BYTES]


def _first_change(old: Outline, new: Outline) -> int:
    pairs = zip(array("Q", old.messages), array("Q", new.messages), strict=False)
    return next(at for at, (one, other) in enumerate(pairs) if one != other)
