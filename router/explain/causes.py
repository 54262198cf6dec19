"""The causes of a miss, in plain words, each with its fix."""

from enum import StrEnum


class Cause(StrEnum):
    TIMESTAMP = "timestamp"
    ID = "id"
    TOOL_ORDER = "tool_order"
    KEY_ORDER = "key_order"
    TEXT_ORDER = "text_order"
    TOOLS_CHANGED = "tools_changed"
    RETRIEVAL = "retrieval_or_memory"
    CHANGING_TEXT = "changing_text"
    REWRITTEN = "rewritten_history"
    MODEL_SWITCH = "model_switch"
    MARKER_MISSING = "marker_missing"
    MARKER_LATE = "marker_after_change"
    TOO_SHORT = "under_minimum"


# Separate applications differ in these ways too, so between conversations they prove less.
VAGUE = frozenset({Cause.TOOLS_CHANGED, Cause.RETRIEVAL, Cause.CHANGING_TEXT})
# These come of a provider's rules, and not of the prompts' text.
OF_RULES = frozenset({Cause.MARKER_MISSING, Cause.MARKER_LATE, Cause.TOO_SHORT})

WORDS = {
    Cause.TIMESTAMP: (
        "A timestamp or date changes ahead of text that stays the same",
        "Move it to the end of the last message, in a block of its own after any cache marker.",
    ),
    Cause.ID: (
        "A UUID, or a request or conversation id, changes ahead of text that stays the same",
        "Take it out of the prompt, or move it behind everything that requests share.",
    ),
    Cause.TOOL_ORDER: (
        "The same tools come in a changing order",
        "Sort the tools by name before you send them.",
    ),
    Cause.KEY_ORDER: (
        "The same JSON comes with its keys in a changing order, or with other spacing",
        "Serialize it one way, with sorted keys: `json.dumps(value, sort_keys=True)`.",
    ),
    Cause.TEXT_ORDER: (
        "The same lines or items come in a changing order",
        "Sort them before you write them into the prompt.",
    ),
    Cause.TOOLS_CHANGED: (
        "Tools are added, removed or edited between requests",
        "Send the same tools every time, and narrow the choice with `tool_choice`.",
    ),
    Cause.RETRIEVAL: (
        "Retrieved text, citations or memory are written into the system prompt, or near it",
        "Keep the start of the prompt fixed. Send that text at the end of the last message, in a "
        "block of its own after any cache marker.",
    ),
    Cause.CHANGING_TEXT: (
        "Text that changes between requests comes ahead of text that stays the same",
        "Put the fixed text first, and what changes at the end of the last message.",
    ),
    Cause.REWRITTEN: (
        "History is rewritten: earlier messages are edited, shortened or dropped between turns",
        "Send earlier messages exactly as before, and only append. If you must trim, trim seldom "
        "and by a lot.",
    ),
    Cause.MODEL_SWITCH: (
        "The model switches within a conversation, and each model has its own cache",
        "Keep a conversation on one model.",
    ),
    Cause.MARKER_MISSING: (
        "A cache marker is missing: text is sent again, but no marker covers it",
        "Put `cache_control` (OpenAI: `prompt_cache_breakpoint`) on the last block that "
        "conversations share, and on the last message.",
    ),
    Cause.MARKER_LATE: (
        "The cache marker is placed after the part that changes, so what it writes is never read",
        "Put a marker on the last block before the change. Split that block if need be.",
    ),
    Cause.TOO_SHORT: (
        "The shared prefix is under the provider's minimum, so it is not cached",
        "Lengthen the fixed prefix to the minimum, with examples or reference text that helps.",
    ),
}
