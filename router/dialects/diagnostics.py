"""A prompt's comparison with that of an earlier reply, in Anthropic's and OpenAI's own fields."""

from warmroute.router.core.outline import Difference, Finding
from warmroute.router.dialects import Usage

_ANTHROPIC_TYPES = {
    "model_changed": "model_changed",
    "tools_changed": "tools_changed",
    "system_changed": "system_changed",
    "message_changed": "messages_changed",
}
_OPENAI_REASONS = {
    "model_changed": "model_changed",
    "tools_changed": "tools_changed",
    "system_changed": "input_changed",
    "message_changed": "input_changed",
}


def anthropic_miss_reason(finding: Finding | None, usage: Usage) -> dict[str, object] | None:
    """None if the prompt only adds to the earlier one, even if that has been evicted."""
    if finding is None:
        return {"type": "unavailable"}
    if (compared := finding.comparison) is None:
        return {"type": "previous_message_not_found"}
    if compared.change is None:
        return None
    if compared.change not in _ANTHROPIC_TYPES:
        return {"type": "unavailable"}
    tokens = _missed_tokens(finding, compared, usage)
    return {"type": _ANTHROPIC_TYPES[compared.change], "cache_missed_input_tokens": tokens}


def openai_diagnostics(finding: Finding | None, usage: Usage) -> dict[str, object]:
    if finding is None:
        return {"type": "unavailable"}
    if (compared := finding.comparison) is None:
        return {"type": "comparison_response_not_found"}
    tokens = _missed_tokens(finding, compared, usage)
    # The next turn may spell the opening of the last reply otherwise, and so lose one block.
    if tokens <= (0 if compared.change else finding.block_size):
        return {"type": "cache_hit"}
    reason = _OPENAI_REASONS.get(compared.change or "")
    if compared.effort_changed:
        reason = "reasoning_effort_changed"
    if reason is None:
        return {"type": "unavailable"}  # OpenAI has no word for what the fleet lost.
    counts = {"cache_missed_tokens": tokens, "comparison_reusable_tokens": compared.reusable_tokens}
    return {"type": "cache_miss", "reason": reason, **counts}


def _missed_tokens(finding: Finding, compared: Difference, usage: Usage) -> int:
    cached_tokens = finding.seen_tokens if usage.cached_tokens is None else usage.cached_tokens
    return max(compared.reusable_tokens - cached_tokens, 0)
