"""Where markers fall in a rendered chat.

A marker covers the prompt up to the first place that depends on what comes after the marker. That
place is found by changing what comes next and rendering again, which holds under any template.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace
from stringzilla import find

from warmroute.router.prompt import request
from warmroute.router.prompt.messages import INSTRUCTION_ROLES, Conversation
from warmroute.router.prompt.prompt import TOOLS, Fields, Marker, NotLocal
from warmroute.router.prompt.request import ChatOptions
from warmroute.router.prompt.template import Template

_T = TypeVar("_T")

# Its first character is one that no real content is likely to begin with.
_OTHER = "\N{OGHAM LETTER BEITH}WARMROUTE7OTHER"
_OTHER_BYTES = _OTHER.encode()
_OTHER_PART = {"type": "text", "text": _OTHER}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_OTHER_TOOL = {
    "type": "function",
    "function": {"name": _OTHER, "description": "", "parameters": _NO_PARAMETERS},
}
_QUESTION = {"role": "user", "content": "?"}
_MESSAGE = msgspec.json.Decoder(dict[str, Any])


def shared_length(one: Sequence[_T], other: Sequence[_T]) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _changed(marker: Marker, count: int, message: Callable[[int], Any]) -> tuple[int, Any] | None:
    """The first message that holds something after `marker`, by index, with that changed."""
    at = marker.message
    if marker.part is not None:
        sent = message(at)
        parts = sent.get("content")
        if isinstance(parts, list) and marker.part + 1 < len(parts):
            return at, sent | {"content": [*parts[: marker.part + 1], _OTHER_PART]}
    if at + 1 >= count:
        return None
    following = message(at + 1)
    kept = {key: following[key] for key in ("role", "name", "tool_call_id") if key in following}
    return at + 1, kept | {"content": _OTHER}


def _with_other_tool(tools: Sequence[_T], marker: Marker) -> list[Any]:
    return [*tools[: None if marker.part is None else marker.part + 1], _OTHER_TOOL]


class Locator:
    """Finds markers in the UTF-8 `text` that `template` made of a chat."""

    def __init__(
        self,
        template: Template,
        conversation: Conversation,
        options: ChatOptions,
        data: Raw,
        text: bytes,
    ) -> None:
        self._template = template
        self._conversation = conversation
        self._options = options
        self._data = data
        self._text = text
        self._items: list[Raw] = []

    def offset(self, marker: Marker) -> int | None:
        """None if the template leaves out what follows the marker, or refuses the change."""
        with suppress(NotLocal):
            if marker.message == TOOLS:
                tools = _with_other_tool(self._options.tools or (), marker)
                return self._shared(self._conversation, replace(self._options, tools=tools))
            messages = self._conversation.messages
            sent = messages.__getitem__ if marker.part is None else self._sent
            change = _changed(marker, len(messages), sent)
            return self._before_change(*change) if change else self._before_reply()
        return None

    def _sent(self, at: int) -> dict[str, Any]:
        self._items = self._items or request.decode(request.ITEMS, self._data, "messages")
        return request.decode(_MESSAGE, self._items[at], "messages")

    def _before_change(self, at: int, sent: dict[str, Any]) -> int | None:
        conversation, messages = self._conversation, self._conversation.messages
        changed, question = self._parsed(sent, _QUESTION).messages
        if all(message["role"] in INSTRUCTION_ROLES for message in messages[:at]):
            # A system prompt is marked on every turn, and seldom depends on the later ones.
            opening = [*messages[:at], changed, *([] if sent["role"] == "user" else [question])]
            with suppress(NotLocal):
                other = self._template.render(
                    replace(conversation, messages=opening), self._options
                )
                before, found, _ = other.partition(_OTHER_BYTES)
                if found and self._text.startswith(before):
                    return len(before)
        whole = [*messages[:at], changed, *messages[at + 1 :]]
        return self._shared(replace(conversation, messages=whole), self._options)

    def _before_reply(self) -> int:
        options, text, render = self._options, self._text, self._template.render
        if not options.add_generation_prompt:
            return len(text)
        closed = replace(options, add_generation_prompt=False)
        # What opens a reply is nearly always the same after one short message as after them all.
        with suppress(NotLocal):
            sample = self._parsed(_QUESTION)
            without = render(sample, replace(closed, tools=None))
            opening = render(sample, replace(options, tools=None)).removeprefix(without)
            if text.endswith(opening):
                return len(text) - len(opening)
        return shared_length(text, render(self._conversation, closed))

    def _shared(self, conversation: Conversation, options: ChatOptions) -> int | None:
        other = self._template.render(conversation, options)
        if other == self._text:
            return None
        end = find(other, _OTHER_BYTES)
        before = memoryview(other)[: end if end >= 0 else None]
        if self._text.startswith(before):
            return len(before)
        return shared_length(self._text, bytes(before))

    def _parsed(self, *sent: dict[str, Any]) -> Conversation:
        # Having a user spares the hashing of a home.
        conversation = Conversation(self._conversation.as_parts, home_key=0, has_user=True)
        conversation.extend(encode(sent))
        return conversation


async def ask_for_marked_tokens(
    markers: Sequence[Marker],
    fields: Fields,
    tokens: list[int],
    render: Callable[[Fields], Awaitable[list[int] | None]],
) -> list[int | None]:
    """The same for a chat that only the engine can render, at one more call for each marker."""
    items = request.decode(request.ITEMS, fields["messages"], "messages")

    def sent(at: int) -> dict[str, Any]:
        return request.decode(_MESSAGE, items[at], "messages")

    async def count(marker: Marker) -> int | None:
        changes: dict[str, Any] = {"add_generation_prompt": False}
        if marker.message == TOOLS:
            tools = request.decode(request.ITEMS, fields["tools"], "tools")
            changes = {"tools": _with_other_tool(tools, marker)}
        elif change := _changed(marker, len(items), sent):
            at, message = change
            changes = {"messages": [*items[:at], message, *items[at + 1 :]]}
        other = await render({**fields, **request.as_fields(changes)})
        if other is None or (other == tokens and "add_generation_prompt" not in changes):
            return None
        return shared_length(tokens, other)

    return await asyncio.gather(*map(count, markers))
