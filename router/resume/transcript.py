"""What a stream has told its client so far."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from warmroute.router.dialects.engine_reply import ABORT, UNREADABLE, aborted, read_event_error
from warmroute.router.errors import ApiError

# Most replies are shorter, and are never parsed.
_MAX_UNPARSED_BYTES = 1 << 16
_PAYLOAD = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
# vLLM sends this when its core dies, and then ends the stream as usual. Generated text cannot spell
# it, since a quote inside a JSON string is escaped.
_ERROR = b'{"error"'
_HEAD_FIELDS = ("id", "object", "created", "model")


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class Choice(Struct, gc=False):
    index: int = 0
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: tuple[Choice, ...] = ()


_CHUNKS = msgspec.json.Decoder(list[_Chunk])


class Transcript:
    """Holds the events as bytes. The other attributes are current only after `catch_up`."""

    __slots__ = ("_unparsed", "failure", "finished", "head", "obstacle", "text")

    def __init__(self) -> None:
        # The engine's report that it has broken off. Whoever acts on it clears it.
        self.failure: ApiError | None = None
        self.text = ""
        # The fields that every chunk of the stream repeats.
        self.head: dict[str, Any] | None = None
        # Whether a finish reason was sent.
        self.finished = False
        # What it held besides plain text.
        self.obstacle: str | None = None
        self._unparsed = bytearray()

    def keep(self, events: bytes) -> bytes:
        """Returns the events that come before any failure."""
        # `find` is several times quicker than `in`, which first tries its operand as an integer.
        if events.find(_ERROR) >= 0 or events.find(ABORT) >= 0:
            events = self._until_failure(events)
        unparsed = self._unparsed
        unparsed += events
        if len(unparsed) > _MAX_UNPARSED_BYTES:
            self.catch_up()
        return events

    def catch_up(self) -> None:
        if not self.obstacle:
            try:
                self._read(_PAYLOAD.findall(self._unparsed))
            except UNREADABLE:
                self.obstacle = "events that the router cannot read"
        self._unparsed.clear()

    def _read(self, payloads: list[bytes]) -> None:
        if payloads and self.head is None:
            first = msgspec.json.decode(payloads[0])
            self.head = {name: first[name] for name in _HEAD_FIELDS if name in first}
        pieces = []
        for chunk in _CHUNKS.decode(b"[%s]" % b",".join(payloads)):
            for choice in chunk.choices:
                if choice.index:
                    self.obstacle = "several choices"
                if choice.finish_reason:
                    self.finished = True
                if not (delta := choice.delta):
                    pieces.append(choice.text or "")
                elif delta.tool_calls:
                    self.obstacle = "a tool call"
                elif delta.reasoning or delta.reasoning_content:
                    self.obstacle = "reasoning"
                else:
                    pieces.append(delta.content or "")
        self.text += "".join(pieces)

    def _until_failure(self, events: bytes) -> bytes:
        start = 0
        for event in events.split(b"\n\n"):
            if ABORT in event:
                self.failure = aborted()
            elif _ERROR in event:
                self.failure = read_event_error(event)
            if self.failure:
                return events[:start]
            start += len(event) + 2
        return events
