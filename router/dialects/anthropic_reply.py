"""An engine's chat reply, as Anthropic's Messages API words it."""

from random import getrandbits
from typing import Any

import msgspec
from msgspec.json import encode

from warmroute.router.dialects import Usage
from warmroute.router.dialects.diagnostics import anthropic_miss_reason
from warmroute.router.dialects.engine_reply import UNREADABLE
from warmroute.router.dialects.openai_cache import LIFETIMES_S
from warmroute.router.dialects.translator import Choice, ToolCall, Translator, whole_choice
from warmroute.router.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Clients drop a thinking block that has none. It is not checked when the block comes back.
_SIGNATURE = "unsigned"
_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%s_delta","%s":%s}}\n\n'
)
_INPUT = msgspec.json.Decoder(dict[str, msgspec.Raw])


def error_body(error: ApiError) -> bytes:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    message = error.message
    if error.code == "context_length_exceeded":
        # Claude Code compacts its history on these words.
        message = f"prompt is too long: {message}"
    details = {"type": _ERROR_TYPES.get(error.status, usual), "message": message}
    return encode({"type": "error", "error": details, "request_id": error.request_id})


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def _new_id(prefix: str) -> str:
    return f"{prefix}_{getrandbits(96):024x}"


def _usage(usage: Usage) -> dict[str, Any]:
    read_tokens, written = usage.cached_tokens or 0, usage.written_tokens
    written_tokens = sum(written.values())
    return {
        "input_tokens": usage.prompt_tokens - read_tokens - written_tokens,
        "cache_read_input_tokens": read_tokens,
        "cache_creation_input_tokens": written_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": written.get(LIFETIMES_S["5m"], 0),
            "ephemeral_1h_input_tokens": written.get(LIFETIMES_S["1h"], 0),
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _tool_use(call: ToolCall, arguments: object) -> dict[str, Any]:
    call_id, name = call.id or _new_id("toolu"), call.function.name or ""
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _arguments(call: ToolCall) -> object:
    try:
        return _INPUT.decode(call.function.arguments or "")
    except UNREADABLE:
        return {}  # The output was cut short, which the stop reason says.


class MessageReply(Translator):
    ping = _event("ping")

    def __init__(self, model: str, max_tokens: int) -> None:
        self.id = _new_id("msg")
        self._model = model
        self._max_tokens = max_tokens
        self._last = Choice()
        # The open block's index and type, and the block of each of the engine's tool calls.
        self._index = -1
        self._open: str | None = None
        self._tool_blocks: dict[int, int] = {}

    def begin(self, expected: Usage) -> bytes:
        return _event("message_start", message=self._message([], expected))

    def translate(self, choice: Choice) -> bytes:
        said, events = choice.delta, b""
        if said.reasoning:
            if self._open != "thinking":
                events += self._start({"type": "thinking", "thinking": "", "signature": ""})
            events += _DELTA % (self._index, b"thinking", b"thinking", encode(said.reasoning))
        if said.content:
            if self._open != "text":
                events += self._start({"type": "text", "text": ""})
            events += _DELTA % (self._index, b"text", b"text", encode(said.content))
        for call in said.tool_calls or ():
            if call.index not in self._tool_blocks:
                events += self._start(_tool_use(call, {}))
                self._tool_blocks[call.index] = self._index
            if piece := call.function.arguments:
                index = self._tool_blocks[call.index]
                events += _DELTA % (index, b"input_json", b"partial_json", encode(piece))
        if choice.finish_reason:
            self._last = choice
        return events

    async def end(self, usage: Usage) -> bytes:
        ending = self._ending(self._last, bool(self._tool_blocks), usage)
        delta = _event("message_delta", delta=ending, usage=_usage(usage))
        return self._stop() + delta + _event("message_stop")

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\ndata: %s\n\n" % error_body(error)

    async def whole(self, body: bytes, usage: Usage) -> bytes:
        if self._max_tokens == 0:
            # The one token that the engine had to write is not the client's.
            usage = Usage(usage.prompt_tokens, usage.cached_tokens, 0, 0, usage.written_tokens)
            return encode(self._message([], usage) | {"stop_reason": "max_tokens"})
        choice = whole_choice(body)
        said, blocks = choice.delta, []
        if said.reasoning:
            blocks.append({"type": "thinking", "thinking": said.reasoning, "signature": _SIGNATURE})
        if said.content:
            blocks.append({"type": "text", "text": said.content})
        blocks += [_tool_use(call, _arguments(call)) for call in said.tool_calls or ()]
        ending = self._ending(choice, bool(said.tool_calls), usage)
        return encode(self._message(blocks, usage) | ending)

    def _message(self, blocks: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        message = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }
        if self.compared_id and (reason := anthropic_miss_reason(self.finding, usage)):
            return message | {"diagnostics": {"cache_miss_reason": reason}}
        return message

    def _ending(self, choice: Choice, calls_tools: bool, usage: Usage) -> dict[str, Any]:
        reason, sequence = "end_turn", None
        if choice.finish_reason == "length":
            at_limit = usage.output_tokens >= self._max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif calls_tools:
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            reason, sequence = "stop_sequence", choice.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _start(self, block: dict[str, Any]) -> bytes:
        stop = self._stop()
        self._index += 1
        self._open = block["type"]
        return stop + _event("content_block_start", index=self._index, content_block=block)

    def _stop(self) -> bytes:
        if self._open is None:
            return b""
        stop = _event("content_block_stop", index=self._index)
        if self._open != "thinking":
            return stop
        return _DELTA % (self._index, b"signature", b"signature", encode(_SIGNATURE)) + stop
