"""An engine's chat reply, as a response or its stream of events."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from secrets import token_hex
from time import time

from msgspec import Raw
from msgspec.json import encode

from warmroute.router.dialects import Usage
from warmroute.router.dialects.diagnostics import openai_diagnostics
from warmroute.router.dialects.openai import error_body
from warmroute.router.dialects.responses.output import (
    CustomCall,
    Event,
    FunctionCall,
    Message,
    Object,
    Output,
    Reasoning,
)
from warmroute.router.dialects.responses.tools import Declared
from warmroute.router.dialects.translator import Choice, ToolCall, Translator, whole_choice
from warmroute.router.errors import ApiError

# Stores a finished response, given its id, its `output` and its whole body.
Keep = Callable[[str, bytes, bytes], Awaitable[None]]

_SHORT_LIFETIME_S = 30 * 60


class ResponsesReply(Translator):
    ping = b": ping\n\n"

    def __init__(
        self, echo: Object, tools: Mapping[str, Declared], keep: Keep | None, prewarms: bool
    ) -> None:
        """`echo` holds the request's settings, which a response repeats."""
        self._token = token_hex(16)
        self.id = f"resp_{self._token}"
        self._head = {"id": self.id, "object": "response", "created_at": int(time()), **echo}
        self._tools = tools
        self._keep = keep
        self._prewarms = prewarms
        self._outputs: list[Output] = []
        # Text ends where anything else begins. Calls may interleave, so they end with the reply.
        self._prose: Output | None = None
        self._calls: dict[int, Output] = {}
        # By output index, the event for a piece, less its number and its text.
        self._templates: list[bytes] = []
        self._next_number = 0
        self._cut_short = False

    def begin(self, expected: Usage) -> bytes:
        fields = {"response": Raw(self._response("in_progress", b"[]"))}
        return self._events([("created", fields), ("in_progress", fields)])

    def translate(self, choice: Choice) -> bytes:
        if self._prewarms:
            return b""
        said, events = choice.delta, b""
        if said.reasoning:
            events = self._write(Reasoning, said.reasoning)
        if said.content:
            events += self._write(Message, said.content)
        if said.tool_calls:
            events += b"".join(map(self._call, said.tool_calls))
        if choice.finish_reason == "length":
            self._cut_short = True
        return events

    async def end(self, usage: Usage) -> bytes:
        unfinished = [output for output in self._outputs if output.status == "in_progress"]
        status, body = await self._finish(usage)
        closing = [event for output in unfinished for event in output.closing()]
        return self._events([*closing, (status, {"response": Raw(body)})])

    def error_event(self, error: ApiError) -> bytes:
        """Both of OpenAI's forms: its SDK raises on the first, and Codex looks for the second."""
        events = b"" if self._next_number else self.begin(Usage(0, None, 0))
        details = {"code": error.code, "message": error.message, "param": error.field}
        fields = encode({"type": "error", "sequence_number": self._next_number, **details})
        events += b"event: error\ndata: %b,%b\n\n" % (fields[:-1], error_body(error)[1:])
        self._next_number += 1
        usual = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": "rate_limit_exceeded" if error.status == 429 else usual}
        failed = self._response("failed", b"[]", error=cause | {"message": error.message})
        return events + self._events([("failed", {"response": Raw(failed)})])

    async def whole(self, body: bytes, usage: Usage) -> bytes:
        if not self._prewarms:
            choice = whole_choice(body)
            said, self._cut_short = choice.delta, choice.finish_reason == "length"
            for kind, text in ((Reasoning, said.reasoning), (Message, said.content)):
                if text:
                    self._outputs.append(kind(self._token, len(self._outputs)))
                    self._outputs[-1].pieces.append(text)
            for call in said.tool_calls or ():
                self._outputs.append(self._new_call(call))
                self._outputs[-1].pieces.append(call.function.arguments or "")
        return (await self._finish(usage))[1]

    def _write(self, kind: type[Output], text: str) -> bytes:
        if type(self._prose) is kind:
            return self._piece(self._prose, text)
        output = kind(self._token, len(self._outputs))
        events = self._open(output)
        self._prose = output
        return events + self._piece(output, text)

    def _call(self, piece: ToolCall) -> bytes:
        events = b""
        if piece.index not in self._calls:
            self._calls[piece.index] = self._new_call(piece)
            events = self._open(self._calls[piece.index])
        if piece.function.arguments:
            events += self._piece(self._calls[piece.index], piece.function.arguments)
        return events

    def _new_call(self, call: ToolCall) -> Output:
        name = call.function.name or ""
        tool = self._tools.get(name) or Declared(name)
        kind = CustomCall if tool.custom else FunctionCall
        return kind(self._token, len(self._outputs), call.id, tool)

    def _open(self, output: Output) -> bytes:
        events = b""
        if self._prose:
            self._prose.status = "completed"
            events, self._prose = self._events(self._prose.closing()), None
        self._outputs.append(output)
        template = b""
        if output.stream:
            name = f"response.{output.stream}.delta"
            fields = encode({"type": name, **output.delta()})[:-1]
            template = b'event: %b\ndata: %b,"sequence_number":%%d,"delta":%%b}\n\n'
            template %= (name.encode(), fields)
        self._templates.append(template)
        return events + self._events(output.opening())

    def _piece(self, output: Output, text: str) -> bytes:
        output.pieces.append(text)
        if not (template := self._templates[output.index]):
            return b""
        self._next_number += 1
        return template % (self._next_number - 1, encode(text))

    def _events(self, events: Iterable[Event]) -> bytes:
        encoded = []
        for kind, fields in events:
            name = f"response.{kind}"
            data = encode({"type": name, "sequence_number": self._next_number, **fields})
            encoded.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))
            self._next_number += 1
        return b"".join(encoded)

    async def _finish(self, usage: Usage) -> tuple[str, bytes]:
        status = "incomplete" if self._cut_short else "completed"
        for output in self._outputs:
            if output.status == "in_progress":
                output.status = status if output is self._outputs[-1] else "completed"
        items = encode([output.item() for output in self._outputs])
        if self.compared_id:
            self._head["prompt_cache_diagnostics"] = openai_diagnostics(self.finding, usage)
        body = self._response(
            status,
            items,
            completed_at=None if self._cut_short else int(time()),
            incomplete_details={"reason": "max_output_tokens"} if self._cut_short else None,
            usage=_counts(usage, 0 if self._prewarms else usage.output_tokens),
        )
        if self._keep:
            await self._keep(self.id, items, body)
        return status, body

    def _response(self, status: str, items: bytes, **fields: object) -> bytes:
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None}
        return encode(self._head | state | fields | {"output": Raw(items)})


def _counts(usage: Usage, output_tokens: int) -> Object:
    written = sum(usage.written_tokens.values())
    short = usage.written_tokens.get(_SHORT_LIFETIME_S, 0)
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": written,
            "cache_write_tokens_details": {
                "ttl_30m_tokens": short,
                "ttl_12h_tokens": written - short,
            },
        },
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": min(usage.reasoning_tokens, output_tokens)},
        "total_tokens": usage.prompt_tokens + output_tokens,
    }
