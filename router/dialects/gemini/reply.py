"""An engine's chat reply, as Gemini's response or its stream."""

from dataclasses import dataclass
from secrets import token_hex

from msgspec.json import Decoder, encode

from warmroute.router.asgi import JSON
from warmroute.router.dialects import Usage
from warmroute.router.dialects.engine_reply import UNREADABLE
from warmroute.router.dialects.gemini.wire import Object, error_body
from warmroute.router.dialects.translator import Choice, ToolCall, Translator, whole_choice
from warmroute.router.errors import ApiError

_ARGUMENTS = Decoder(Object)
_REASONS = {"length": "MAX_TOKENS", "stop": "STOP", "tool_calls": "STOP"}
_PARTS = b'{"candidates":[{"content":{"role":"model","parts":[%b]},"index":0}],%b'


@dataclass(slots=True)
class _Call:
    id: str | None
    name: str
    arguments: list[str]


class GeminiReply(Translator):
    # The SDK raises on a comment, but skips a blank line.
    ping = b"\n"

    def __init__(self, model: str, shows_thoughts: bool, as_events: bool = True) -> None:
        """Without `as_events`, a stream is one JSON array."""
        self._identity = {"modelVersion": model, "responseId": token_hex(12)}
        self._identity_json = encode(self._identity)[1:]
        self._shows_thoughts = shows_thoughts
        self._as_events = as_events
        self._separator = b"["
        self._calls: dict[int, _Call] = {}
        self._reason: str | None = None
        if not as_events:
            self.stream_type = JSON

    def translate(self, choice: Choice) -> bytes:
        said = choice.delta
        if choice.finish_reason:
            self._reason = choice.finish_reason
        if said.tool_calls:
            for piece in said.tool_calls:
                self._collect(piece.index, piece)
        parts = b'{"text":%b}' % encode(said.content) if said.content else b""
        if said.reasoning and self._shows_thoughts:
            thought = encode({"text": said.reasoning, "thought": True})
            parts = thought + b"," + parts if parts else thought
        return parts and self._framed(_PARTS % (parts, self._identity_json))

    async def end(self, usage: Usage) -> bytes:
        return self._last(self._response([], usage))

    def error_event(self, error: ApiError) -> bytes:
        return self._last(error_body(error))

    async def whole(self, body: bytes, usage: Usage) -> bytes:
        choice = whole_choice(body)
        said, self._reason = choice.delta, choice.finish_reason
        parts: list[Object] = []
        if said.reasoning and self._shows_thoughts:
            parts.append({"text": said.reasoning, "thought": True})
        if said.content:
            parts.append({"text": said.content})
        for index, call in enumerate(said.tool_calls or ()):
            self._collect(index, call)
        return self._response(parts, usage)

    def _collect(self, index: int, piece: ToolCall) -> None:
        """Gemini sends a call whole, with its arguments as an object."""
        if index not in self._calls:
            self._calls[index] = _Call(piece.id, "", [])
        call = self._calls[index]
        call.name = call.name or piece.function.name or ""
        call.arguments.append(piece.function.arguments or "")

    def _response(self, parts: list[Object], usage: Usage) -> bytes:
        reason = _REASONS.get(self._reason or "stop", "OTHER")
        for call in self._calls.values():
            try:
                arguments = _ARGUMENTS.decode("".join(call.arguments).strip() or "{}")
            except UNREADABLE:
                reason = reason if reason == "MAX_TOKENS" else "MALFORMED_FUNCTION_CALL"
            else:
                parts.append(
                    {"functionCall": {"id": call.id, "name": call.name, "args": arguments}}
                )
        # The SDK's chat forgets a whole turn if one of its chunks has no part.
        content = {"role": "model", "parts": parts or [{"text": ""}]}
        candidate = {"content": content, "finishReason": reason, "index": 0}
        return encode({"candidates": [candidate], "usageMetadata": _counts(usage)} | self._identity)

    def _framed(self, chunk: bytes) -> bytes:
        if self._as_events:
            return b"data: %b\r\n\r\n" % chunk
        separator, self._separator = self._separator, b",\r\n"
        return separator + chunk

    def _last(self, chunk: bytes) -> bytes:
        return self._framed(chunk) + (b"" if self._as_events else b"]")


def _counts(usage: Usage) -> dict[str, int]:
    counts = {
        "promptTokenCount": usage.prompt_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "totalTokenCount": usage.prompt_tokens + usage.output_tokens,
    }
    if usage.cached_tokens is not None:
        counts["cachedContentTokenCount"] = usage.cached_tokens
    if usage.reasoning_tokens:
        counts["thoughtsTokenCount"] = usage.reasoning_tokens
    return counts
