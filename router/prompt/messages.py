"""A request's messages, changed as vLLM and transformers change them before a template."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType
from xxhash import xxh3_64_intdigest

from warmroute.router.prompt.prompt import PromptError
from warmroute.router.prompt.request import ITEMS, decode
from warmroute.router.prompt.sandbox import Printable

Message = dict[str, Any]

# Stands at the start of each message that has media, since some templates move media there.
MEDIA_MARK = "WARMROUTE7MEDIA7MARK"
INSTRUCTION_ROLES = ("system", "developer")
BILLING_LINE = "x-anthropic-billing-header"
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "thinking": "thinking",
    "refusal": "refusal",
}
# vLLM passes any other key of a text part on to the template.
_CONSUMED_KEYS = {"type", "closed", "name", "data", "prompt_cache_breakpoint", *_TEXT_KEYS.values()}


class _Sent(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    name: Any = None
    task: Any = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    tool_call_id: Any = None
    tools: Any | UnsetType = UNSET


_SENT = msgspec.json.Decoder(_Sent)


@dataclass(slots=True)
class Conversation:
    # Content is a list of parts, not a string.
    as_parts: bool
    # A hash of the messages up to and including the first user message.
    home_key: int
    messages: list[Message] = field(default_factory=list)
    text_chars: int = 0
    argument_chars: int = 0
    media_count: int = 0
    has_user: bool = False
    has_developer: bool = False
    # It holds something that is not modelled here.
    unusual: bool = False

    @classmethod
    def parse(cls, data: bytes, as_parts: bool, seed: int) -> "Conversation":
        conversation = cls(as_parts, home_key=seed)
        conversation.extend(decode(ITEMS, data, "messages"))
        if not conversation.messages:
            raise PromptError("`messages` is empty")
        return conversation

    def extend(self, items: Iterable[Raw]) -> None:
        for item in items:
            name = f"messages[{len(self.messages)}]"
            try:
                self._add(decode(_SENT, item, name), name)
            except RecursionError:
                raise PromptError(f"`{name}` is nested too deeply") from None

    def _add(self, sent: _Sent, name: str) -> None:
        role, content = sent.role, sent.content
        if role == "assistant" and not content and sent.refusal and isinstance(sent.refusal, str):
            content = sent.refusal
        parts, media = self._parts([content] if isinstance(content, str) else content or [], name)
        if role == "system":
            parts = _without_billing_line(parts)
        if media:
            self.media_count += len(media)
            parts.insert(0, {"type": "text", "text": MEDIA_MARK})
        text = "\n".join([part["text"] for part in parts if part["text"]])
        self.text_chars += len(text)
        if not self.has_user:
            # Not the JSON itself: clients move cache markers, and with them the content's form.
            self.home_key = xxh3_64_intdigest(msgspec.json.encode((text, media)), self.home_key)
            self.has_user = role == "user"

        message: Message = {"role": role, "content": text}
        if self.as_parts:
            message["content"] = "\n".join(_texts(parts)) if role == "tool" else parts
        if role == "assistant":
            message = self._with_assistant_fields(message, sent, name)
        elif role == "tool" and sent.tool_call_id is not None:
            message["tool_call_id"] = sent.tool_call_id
        elif role == "developer":
            self.has_developer = True
            self.unusual |= sent.tools is not UNSET
        if isinstance(sent.name, str):
            message["name"] = sent.name
        if isinstance(sent.task, str):
            message["task"] = sent.task
        self.messages.append(message)

    def _parts(
        self, content: Iterable[str | dict[str, Any]], name: str
    ) -> tuple[list[Message], list[Any]]:
        """The text parts, and what identifies each of the others."""
        parts, media = [], []
        for part in content:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
                continue
            kind = part.get("type")
            if not isinstance(kind, str | None):
                raise PromptError(f"`{name}` has a content part whose `type` is not a string")
            if kind == "tool_reference":
                self.unusual = True
            elif kind not in _TEXT_KEYS:
                media.append({key: part[key] for key in sorted(part) if key != "cache_control"})
            elif isinstance(text := part.get(_TEXT_KEYS[kind]), str):
                self.unusual |= "uuid" in part
                extra = {key: part[key] for key in part if key not in _CONSUMED_KEYS}
                parts.append({"type": "text", "text": text, **extra})
            else:
                raise PromptError(
                    f"`{name}` has a {kind} part without a `{_TEXT_KEYS[kind]}` string"
                )
        return parts, media

    def _with_assistant_fields(self, message: Message, sent: _Sent, name: str) -> Message:
        if sent.tool_calls:
            try:
                message["tool_calls"] = [_tool_call(call) for call in sent.tool_calls]
            except (KeyError, TypeError):
                raise PromptError(
                    f"`{name}.tool_calls` must be a list of objects with an `id`, a `type` and a "
                    "`function` that has a `name` and a string of `arguments`"
                ) from None
            self.argument_chars += sum(
                len(call["function"]["arguments"]) for call in sent.tool_calls
            )
        reasoning = sent.reasoning_content if sent.reasoning is None else sent.reasoning
        if reasoning is None:
            return message
        self.unusual |= not isinstance(reasoning, str)
        copies = {"reasoning": reasoning, "reasoning_content": reasoning}
        return {"thinking": reasoning} | message | copies


def _texts(parts: list[Message]) -> list[str]:
    return [part["text"] for part in parts]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    source = function["arguments"]
    try:
        arguments = json.loads(source)
    except ValueError:
        arguments = None
    # Templates that print a whole call show its keys in the order that vLLM's validation leaves.
    function = {"arguments": None, "name": function["name"]} | function
    function["arguments"] = Printable(arguments, len(source)) if isinstance(arguments, dict) else {}
    ordered = {"id": call["id"], "function": function, "type": call["type"]}
    return ordered | call | ordered


def _without_billing_line(parts: list[Message]) -> list[Message]:
    kept = []
    for part in parts:
        if not part["text"].startswith(BILLING_LINE):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def developer_as_system(messages: list[Message]) -> list[Message]:
    """For a template that has no developer role: all instructions become one first message."""
    instructions = [message for message in messages if message["role"] in INSTRUCTION_ROLES]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [messages[0] | {"role": "system"}, *messages[1:]]
    contents = [message["content"] for message in instructions]
    texts = [each if isinstance(each, str) else "\n".join(_texts(each)) for each in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] not in INSTRUCTION_ROLES)]
