"""What the dialects that reword an engine's chat reply have in common."""

import msgspec
from msgspec import Struct

from warmroute.router.dialects import Reply
from warmroute.router.dialects.engine_reply import UNREADABLE, EngineError, not_understood


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct, gc=False):
    # In a stream, the pieces of one call have one index, and the first has the id and the name.
    index: int = 0
    id: str | None = None
    function: Function = msgspec.field(default_factory=Function)


class Said(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct, gc=False):
    # The engine's whole message is put here too, as if it were a stream's only piece.
    delta: Said = msgspec.field(default_factory=Said)
    message: Said | None = None
    finish_reason: str | None = None
    # The stop string or token that ended the output.
    stop_reason: str | int | None = None


class _Chunk(Struct, gc=False):
    choices: tuple[Choice, ...] = ()
    error: EngineError | None = None


_CHUNK = msgspec.json.Decoder(_Chunk)


def whole_choice(body: bytes) -> Choice:
    try:
        choice = _CHUNK.decode(body).choices[0]
    except (*UNREADABLE, IndexError):
        raise not_understood() from None
    choice.delta = choice.message or choice.delta
    return choice


class Translator(Reply):
    def translate(self, choice: Choice) -> bytes:
        """The dialect's events for one piece of the output."""
        raise NotImplementedError

    def feed(self, events: bytes) -> bytes:
        said = b""
        for event in events.split(b"\n\n"):
            if not event.startswith(b"data: {") or self.failure:
                continue
            try:
                chunk = _CHUNK.decode(event[6:])
            except UNREADABLE:
                self.failure = not_understood()
                continue
            if chunk.choices:
                said += self.translate(chunk.choices[0])
            elif chunk.error:
                self.failure = chunk.error.as_api_error()
        return said
