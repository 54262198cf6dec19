"""Rewrites a sequel's stream into the rest of the stream that it continues."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder, decode, encode

from warmroute.router.dialects import Usage
from warmroute.router.dialects.engine_reply import (
    UNREADABLE,
    EngineUsage,
    EventStream,
    not_understood,
)
from warmroute.router.resume.sequel import Sequel
from warmroute.router.resume.transcript import Choice, Transcript

_DONE = b"data: [DONE]\n\n"


class _Shape(Struct):
    """What a chunk must be like to be rewritten."""

    choices: list[Choice]
    usage: EngineUsage | None = None


_SHAPE = Decoder(_Shape)


class Diverged(Exception):
    """The engine wrote the last word otherwise. None of its stream has been passed on."""


class Splice:
    """Gives each chunk the first stream's shape and ids, and usage that counts the whole reply."""

    def __init__(self, said: Transcript, sequel: Sequel, is_chat: bool, first: Usage) -> None:
        """`first` is what is known of the first call's prompt."""
        self._head = said.head or {}
        self._sequel = sequel
        self._is_chat = is_chat
        self._first = first
        self._stream = EventStream(True, lambda usage: usage)
        self._overlap = sequel.overlap
        self._chunks = 0
        self._ended = False
        # No engine sees a stop string that lies across the seam, so text is held until none can.
        self._seam_chars = max(map(len, sequel.asked.stops), default=1) - 1
        self._tail = said.text[-self._seam_chars :] if self._seam_chars else ""
        self._held = ""

    @property
    def engine_usage(self) -> Usage | None:
        """The sequel's own."""
        return self._stream.usage

    async def read(self, source: Callable[[], Awaitable[bytes]]) -> bytes:
        while not self._ended and (data := await source()):
            if events := self.feed(data):
                return events
        return b""

    def feed(self, data: bytes) -> bytes:
        events = b""
        for event in self._stream.feed(data).split(b"\n\n")[:-1]:
            if self._ended:
                break
            if not (event.startswith(b"data: {") and b'"choices"' in event):
                events += event + b"\n\n"
                continue
            try:
                _SHAPE.decode(event[6:])
                events += self._rewrite(decode(event[6:]))
            except UNREADABLE:
                raise not_understood() from None
        return events

    def ending(self, finish_reason: str | None, text: str = "", stop: str | None = None) -> bytes:
        """Ends the stream without an engine. There is no reason if the client has had one."""
        self._ended = True
        said = {"delta": {"content": text}} if self._is_chat else {"text": text}
        choice = {"index": 0, **said, "finish_reason": finish_reason, "stop_reason": stop}
        prompt_tokens = self._first.prompt_tokens + self._sequel.said_tokens
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": self._chunks}
        last = self._event({"choices": [choice]}) if finish_reason else b""
        return last + self._event({"choices": [], "usage": counts}) + _DONE

    def _rewrite(self, chunk: dict[str, Any]) -> bytes:
        if not chunk["choices"]:
            return self._event(chunk)
        choice = chunk["choices"][0]
        others = {key: value for key, value in (choice.pop("delta", None) or {}).items() if value}
        others.pop("role", None)
        text = others.pop("content", None) or choice.pop("text", None) or ""
        choice.pop("text", None)
        self._chunks += bool(text)
        ends_text = bool(others or choice.get("finish_reason"))
        if self._overlap:
            text = self._past_overlap(text, ends_text)
        if self._tail:
            self._held += text
            if ending := self._stop_on_the_seam():
                return ending
            text = ""
            if ends_text or len(self._held) >= self._seam_chars:
                text, self._tail = self._held, ""
        if not (text or ends_text):
            return b""
        choice |= {"delta": {"content": text} | others} if self._is_chat else {"text": text}
        return self._event(chunk)

    def _past_overlap(self, text: str, ends_text: bool) -> str:
        overlap = self._overlap
        if text.startswith(overlap):
            self._overlap = ""
            return text[len(overlap) :]
        if overlap.startswith(text) and not ends_text:
            self._overlap = overlap[len(text) :]
            return ""
        if not self._sequel.overlap.isspace():
            raise Diverged
        # Whatever follows fits after other spacing too.
        self._overlap = ""
        return text.lstrip()

    def _stop_on_the_seam(self) -> bytes:
        asked, seam, window = self._sequel.asked, len(self._tail), self._tail + self._held
        starts = ((window.find(stop, max(seam - len(stop) + 1, 0)), stop) for stop in asked.stops)
        found = [(start + len(stop), stop) for start, stop in starts if 0 <= start < seam]
        if not found:
            return b""
        end, stop = min(found)
        return self.ending("stop", window[seam:end] * asked.include_stop_str_in_output, stop)

    def _event(self, chunk: dict[str, Any]) -> bytes:
        if counts := chunk.get("usage"):
            counts["prompt_tokens"] -= self._sequel.said_tokens
            counts["completion_tokens"] = counts.get("completion_tokens") or 0
            counts["completion_tokens"] += self._sequel.said_tokens
            counts["total_tokens"] = counts["prompt_tokens"] + counts["completion_tokens"]
            counts["prompt_tokens_details"] = {"cached_tokens": self._first.cached_tokens}
        return b"data: %s\n\n" % encode(chunk | self._head)
