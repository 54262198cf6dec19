"""A request to Anthropic's Messages API, as a chat request."""

from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field
from msgspec.json import Decoder

from warmroute.router.dialects import TOOLS, Marker, Request
from warmroute.router.dialects.engine_request import (
    Name,
    Priority,
    chat_fields,
    decode,
    thinking_switch,
)
from warmroute.router.dialects.openai_cache import LIFETIMES_S, MAX_MARKERS, CacheControl
from warmroute.router.dialects.turns import Message, as_parts, with_late_system
from warmroute.router.errors import ApiError
from warmroute.router.prompt.messages import BILLING_LINE

_NO_INPUT = Raw(b"{}")
# Only with these is the engine's own count of cached tokens in its first chunk, which is when
# `message_start` has to state it.
_STREAM_OPTIONS = Raw(b'{"include_usage":true,"continuous_usage_stats":true}')


class _Source(Struct, gc=False):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[_Block]" = ""


class _Block(Struct, gc=False):
    """The fields of every kind of content block that a self-hosted model can be given."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Raw = _NO_INPUT
    tool_use_id: str | None = None
    tool_name: str = ""
    content: "str | list[_Block] | None" = None
    source: str | _Source | None = None
    title: str | None = None
    context: str | None = None
    cache_control: CacheControl | None = None


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    # A system message may carry only settings.
    content: str | list[_Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


class _Tool(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Raw = field(default_factory=Raw)
    strict: bool | None = None
    cache_control: CacheControl | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Raw


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Diagnostics(Struct):
    previous_message_id: Name | None = None


class Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: Name | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool | None = None
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_control: CacheControl | None = None
    diagnostics: _Diagnostics | None = None
    # These need Anthropic's servers, and ignoring them would lose part of the prompt.
    thread: Any = None
    container: Any = None
    mcp_servers: Any = None
    # vLLM's.
    cache_salt: Name | None = None
    priority: Priority | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None

    @property
    def format(self) -> _Format | None:
        return (self.output_config and self.output_config.format) or self.output_format


_BODY = Decoder(Body)


def read_body(data: bytes) -> Body:
    body = decode(_BODY, data)
    for name in ("thread", "container", "mcp_servers"):
        if getattr(body, name):
            raise ApiError(400, f"`{name}` is not supported by self-hosted models.")
    return body


def as_request(body: Body, body_bytes: int, keeps_late_system: bool) -> Request:
    chat = _Chat()
    tools = [chat.tool(tool, at) for at, tool in enumerate(body.tools or ())]
    try:
        chat.add("system", body.system or "")
        for message in _shown(body.messages):
            chat.add(message.role, [] if message.content is None else message.content)
    except UnicodeDecodeError:
        raise ApiError(400, "A tool's `input` is not valid UTF-8.") from None
    chat.close(body.cache_control)
    messages, markers = with_late_system(chat.messages, chat.markers, keeps_late_system)

    values = {
        "messages": messages,
        "tools": tools or None,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences or None,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_k": body.top_k,
        "seed": body.seed,
        "ignore_eos": body.ignore_eos,
        "reasoning_effort": body.output_config and body.output_config.effort,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    if messages and messages[-1]["role"] == "assistant":
        values |= {"continue_final_message": True, "add_generation_prompt": False}
    if body.thinking:
        switch = thinking_switch(body.thinking.type != "disabled")
        values["chat_template_kwargs"] = switch | (body.chat_template_kwargs or {})
    if tools and body.tool_choice:
        values |= _tool_choice(body.tool_choice)
    if shape := body.format:
        schema = {"name": "output", "schema": shape.schema}
        values["response_format"] = {"type": "json_schema", "json_schema": schema}
    fields = chat_fields(values, streams := bool(body.stream))
    if streams:
        fields["stream_options"] = _STREAM_OPTIONS
    return Request(
        kind="chat",
        model=body.model or None,
        fields=fields,
        body_bytes=body_bytes,
        streams=streams,
        priority=body.priority or 0,
        client_salt=body.cache_salt or None,
        markers=markers,
        loose_max_tokens=body.max_tokens,
    )


def _shown(messages: list[_Message]) -> list[_Message]:
    """Without the system messages that were meant for an earlier turn alone."""
    shown, is_past = [], False
    for message in reversed(messages):
        if message.role != "system":
            if message.content is None:
                raise ApiError(400, f"A message of role `{message.role}` needs `content`.")
            is_past = is_past or message.role == "user"
        elif is_past and message.clear_at == "next_user_message":
            continue
        shown.append(message)
    return shown[::-1]


def _tool_choice(choice: _ToolChoice) -> dict[str, Any]:
    chosen: Any = "required" if choice.type == "any" else choice.type
    if choice.type == "tool":
        chosen = {
            "type": "function",
            "function": {"name": _required(choice.name, "tool_choice", "name")},
        }
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.disable_parallel_tool_use}


def _required(value: str | None, owner: str, name: str) -> str:
    if value is None:
        raise ApiError(400, f"A `{owner}` needs a string `{name}`.")
    return value


class _Chat:
    """Gathers messages. As at Anthropic, neighbours with one role make one turn."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.markers: list[Marker] = []
        # From tool results, which can hold only text. They follow in a user message.
        self._images: list[Message] = []
        # By message.
        self._thoughts: dict[int, list[str]] = {}

    def tool(self, tool: _Tool, at: int) -> dict[str, Any]:
        if tool.type not in (None, "custom"):
            raise ApiError(400, f"`tools[{at}]` is one of Anthropic's own, {tool.type[:100]}.")
        if not (tool.name and tool.input_schema):
            raise ApiError(400, f"`tools[{at}]` needs a `name` and an `input_schema`.")
        if tool.cache_control:
            self.markers.append(Marker(LIFETIMES_S[tool.cache_control.ttl], TOOLS, at))
        function = {"name": tool.name, "description": tool.description}
        strict = {"strict": True} if tool.strict else {}
        return {
            "type": "function",
            "function": function | {"parameters": tool.input_schema} | strict,
        }

    def add(self, role: str, content: str | list[_Block]) -> None:
        messages = self.messages
        if isinstance(content, str):
            if role != "system" and not (messages and messages[-1]["role"] == role):
                messages.append({"role": role, "content": content})
                return
            content = [_Block("text", content)]
        for block in content:
            kind = block.type
            if kind == "tool_result":
                self._add_result(block)
            elif kind == "tool_use":
                function = {"name": _required(block.name, kind, "name")}
                function["arguments"] = str(block.input, "utf-8")
                call = {"id": _required(block.id, kind, "id"), "type": "function"}
                calls = self._turn("assistant").setdefault("tool_calls", [])
                calls.append(call | {"function": function})
            elif kind == "thinking":
                self._turn("assistant")
                self._thoughts.setdefault(len(messages) - 1, []).append(block.thinking)
            elif kind != "redacted_thinking":
                self._add_parts(role, block)
            if block.cache_control:
                self._mark(block.cache_control, whole=kind == "tool_use")
        if self._images:
            self._extend(self._turn("user"), self._images)
            self._images = []

    def close(self, automatic: CacheControl | None) -> None:
        for at, thoughts in self._thoughts.items():
            self.messages[at]["reasoning"] = "".join(thoughts)
        if automatic:
            last = self.markers[-1] if self.markers else None
            self._mark(automatic, whole=True)
            if last and self.markers[-1] == self._simplified(last):
                self.markers.pop()
        self.markers = markers = list(map(self._simplified, self.markers))
        if len(markers) > MAX_MARKERS:
            raise ApiError(
                400,
                f"At most {MAX_MARKERS} blocks may have `cache_control`. Found {len(markers)}.",
            )
        if any(first.lifetime_s < then.lifetime_s for first, then in pairwise(markers)):
            raise ApiError(400, "A `cache_control` of 1h must not come after one of 5m.")

    def _simplified(self, marker: Marker) -> Marker:
        """The end of a whole message is the quickest to find."""
        if marker.message == TOOLS or marker.part is None:
            return marker
        is_last = marker.part + 1 >= len(as_parts(self.messages[marker.message]["content"]))
        return replace(marker, part=None) if is_last else marker

    def _add_result(self, block: _Block) -> None:
        call_id = _required(block.tool_use_id, block.type, "tool_use_id")
        content = block.content or ""
        message = {"role": "tool", "tool_call_id": call_id, "content": ""}
        self.messages.append(message)
        if isinstance(content, str):
            message["content"] = content
            return
        for inner in content:
            for part in _parts(inner):
                if part["type"] == "text":
                    self._extend(message, [part])
                else:
                    self._images.append(part)
            if inner.cache_control:
                self._mark(inner.cache_control, whole=False)

    def _add_parts(self, role: str, block: _Block) -> None:
        if role == "system":
            if block.text and block.text.startswith(BILLING_LINE):
                block.text = block.text.partition("\n")[2]
            if block.text == "":
                return
        self._extend(self._turn(role), _parts(block))

    def _turn(self, role: str) -> Message:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]

    def _extend(self, message: Message, parts: list[Message]) -> None:
        # A lone text is a string whichever way it was sent, since clients switch as markers move.
        content = message["content"]
        if isinstance(content, list):
            content += parts
        elif not content and len(parts) == 1 and parts[0]["type"] == "text":
            message["content"] = parts[0]["text"]
        elif parts:
            message["content"] = as_parts(content or None) + parts

    def _mark(self, control: CacheControl, whole: bool) -> None:
        if self.messages:
            part = None if whole else max(len(as_parts(self.messages[-1]["content"])) - 1, 0)
            self.markers.append(Marker(LIFETIMES_S[control.ttl], len(self.messages) - 1, part))


def _parts(block: _Block) -> list[Message]:
    kind, source = block.type, block.source
    if kind == "text":
        return [{"type": "text", "text": _required(block.text, kind, "text")}]
    if kind == "tool_reference":
        return as_parts(block.tool_name)
    if kind == "search_result" and isinstance(source, str):
        return _labelled([block.title, source], block.content)
    if isinstance(source, _Source):
        if kind == "image" and source.type in ("base64", "url"):
            url = source.url or f"data:{source.media_type};base64,{source.data}"
            return [{"type": "image_url", "image_url": {"url": url}}]
        if kind == "document" and source.type in ("text", "content"):
            return _labelled([block.title, block.context], source.data or source.content)
        kind += f"` with a source of type `{source.type}"
    raise ApiError(400, f"A block of type `{kind[:200]}` cannot be given to a self-hosted model.")


def _labelled(labels: list[str | None], content: str | list[_Block] | None) -> list[Message]:
    blocks = content if isinstance(content, list) else [_Block("text", content or "")]
    if any(block.type not in ("text", "image") for block in blocks):
        raise ApiError(400, "A document or a search result can hold only text and images.")
    heading = [{"type": "text", "text": label} for label in labels if label]
    return heading + [part for block in blocks for part in _parts(block)]
