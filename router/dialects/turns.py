"""Instructions that come in mid-conversation, put where they leave the history cached."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from warmroute.router.dialects import TOOLS, Marker
from warmroute.router.prompt.messages import INSTRUCTION_ROLES

Message = dict[str, Any]


def as_parts(content: str | list[Any] | None) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def with_late_system(
    messages: list[Message], markers: Sequence[Marker], in_place: bool
) -> tuple[list[Message], Sequence[Marker]]:
    """`in_place` is the reader's `keeps_late_system`. The arguments are left as they are.

    Other templates refuse such a message, drop it, or move it to the front. There it becomes tagged
    text in the user's turn, since many of them also refuse two user messages in a row.
    """
    is_late, late = False, set()
    for at, message in enumerate(messages):
        if message["role"] not in INSTRUCTION_ROLES:
            is_late = True
        elif is_late:
            late.add(at)
        elif message["role"] == "developer":
            in_place = False  # vLLM may then gather all instructions into the first message.
    if not late:
        return messages, markers
    if in_place:
        return [
            m | {"role": "system"} if at in late else m for at, m in enumerate(messages)
        ], markers

    folded: list[Message] = []
    # For each message, the one that it went into and its range of parts there.
    places: list[tuple[int, int, int]] = []
    for at, message in enumerate(messages):
        parts = as_parts(message.get("content"))
        if at in late:
            parts = list(map(_tagged, parts))
            message = {"role": "user", "content": parts}
            joins = folded[-1]["role"] in ("user", "tool")
        else:
            joins = at - 1 in late and message["role"] == folded[-1]["role"] == "user"
        if not joins:
            folded.append(message)
            places.append((len(folded) - 1, 0, len(parts)))
            continue
        if places[-1][1] == 0:  # Copied once, however many join it.
            folded[-1] = folded[-1] | {"content": [*as_parts(folded[-1].get("content"))]}
        content = folded[-1]["content"]
        places.append((len(folded) - 1, len(content), len(content) + len(parts)))
        content += parts

    def moved(marker: Marker) -> Marker:
        if marker.message == TOOLS:
            return marker
        at, start, end = places[marker.message]
        part = end - 1 if marker.part is None else start + marker.part
        is_last = part + 1 >= len(as_parts(folded[at].get("content")))
        return replace(marker, message=at, part=None if is_last else max(part, 0))

    return folded, list(map(moved, markers))


def _tagged(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(text := part.get("text"), str):
        return part | {"text": f"<system-reminder>\n{text}\n</system-reminder>"}
    return part
