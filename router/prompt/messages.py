"""A request's messages, changed as vLLM and transformers change them before a template."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from warmroute.router.prompt.prompt import PromptError, Shape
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
_ALL_SENT = msgspec.json.Decoder(list[_Sent])


class Conversation(Shape):
    # Content is a list of parts, not a string.
    as_parts: bool
    # A hash of the messages up to and including the first user message.
    home_key: int
    messages: list[Message] = msgspec.field(default_factory=list)
    argument_chars: int = 0
    media_count: int = 0
    has_user: bool = False
    has_developer: bool = False
    # It holds something that is not modelled here.
    unusual: bool = False

    @classmethod
    def parse(cls, data: bytes | Raw, as_parts: bool, seed: int) -> "Conversation":
        conversation = cls(as_parts, home_key=seed)
        conversation.extend(data)
        if not conversation.messages:
            raise PromptError("`messages` is empty")
        return conversation

    def extend(self, data: bytes | Raw) -> None:
        """Adds the messages of a JSON array."""
        try:
            sent: Iterable[_Sent] = _ALL_SENT.decode(data)
        except (ValueError, RecursionError):
            # Again one by one, to name the message at fault.
            sent = (decode(_SENT, item, self._name) for item in decode(ITEMS, data, "messages"))
        try:
            self.hashes += b"".join([self._add(each) for each in sent])
        except RecursionError:
            raise PromptError(f"`{self._name}` is nested too deeply") from None

    @property
    def _name(self) -> str:
        """Of the message that is being added."""
        return f"messages[{len(self.messages)}]"

    def _add(self, sent: _Sent) -> bytes:
        """Returns the message's hash."""
        role, content = sent.role, sent.content
        if role == "assistant" and not content and sent.refusal and isinstance(sent.refusal, str):
            content = sent.refusal
        parts, media = self._parts([content] if isinstance(content, str) else content or [])
        if role == "system":
            parts = _without_billing_line(parts)
        if media:
            self.media_count += len(media)
            parts.insert(0, {"type": "text", "text": MEDIA_MARK})
        text = parts[0]["text"] if len(parts) == 1 else "\n".join(filter(None, _texts(parts)))
        self.text_chars += len(text)
        if role in INSTRUCTION_ROLES and self.system_count == len(self.messages):
            self.system_count += 1
            self.system_chars += len(text)
            self.system_text = max(self.system_text, text, key=len)
        # Not of the JSON itself: clients move cache markers, and with them the content's form.
        said = xxh3_64_intdigest(text.encode())
        if media:
            said = xxh3_64_intdigest(msgspec.json.encode(media), said)
        if not self.has_user:
            self.home_key = xxh3_64_intdigest(said.to_bytes(8), self.home_key)
            self.has_user = role == "user"

        message: Message = {"role": role, "content": text}
        if self.as_parts:
            message["content"] = "\n".join(_texts(parts)) if role == "tool" else parts
        if role == "assistant":
            message = self._with_assistant_fields(message, sent)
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
        rest = role, sent.tool_calls or None, message.get("reasoning")
        return xxh3_64_digest(msgspec.json.encode(rest), said)

    def _parts(self, content: Iterable[str | dict[str, Any]]) -> tuple[list[Message], list[Any]]:
        """The text parts, and what identifies each of the others."""
        parts, media = [], []
        for part in content:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
                continue
            kind = part.get("type")
            if not isinstance(kind, str | None):
                raise PromptError(f"`{self._name}` has a content part whose `type` is not a string")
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
                    f"`{self._name}` has a {kind} part without a `{_TEXT_KEYS[kind]}` string"
                )
        return parts, media

    def _with_assistant_fields(self, message: Message, sent: _Sent) -> Message:
        if sent.tool_calls:
            try:
                message["tool_calls"] = [_tool_call(call) for call in sent.tool_calls]
            except (KeyError, TypeError):
                raise PromptError(
                    f"`{self._name}.tool_calls` must be a list of objects with an `id`, a `type` "
                    "and a `function` that has a `name` and a string of `arguments`"
                ) from None
            chars = sum(len(call["function"]["arguments"]) for call in sent.tool_calls)
            self.argument_chars += chars
            self.text_chars += chars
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
