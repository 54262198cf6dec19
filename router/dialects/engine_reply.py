"""Reads usage and errors out of an engine's replies, and leaves the other bytes unparsed."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from warmroute.router.dialects import Usage
from warmroute.router.errors import ApiError

_EVENT_END = b"\n\n"
_DATA = b"data:"
_DONE = b"[DONE]\n\n"
# Generated text cannot spell this, since a quote inside a JSON string is escaped.
_USAGE_KEY = b'"prompt_tokens"'
# Nor this, with which a vLLM that is being stopped ends its replies as if they were whole.
ABORT = b'"finish_reason":"abort"'
_TOO_LONG = re.compile(r"maximum context length (?:is|\()|longer than the maximum model length")
# What a decoder raises. msgspec's own errors and those of Unicode are ValueErrors.
UNREADABLE = (ValueError, RecursionError)

# The scheduler learns from these and the store adds them up, so a wild one would outlast its reply.
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class _Details(msgspec.Struct):
    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class EngineUsage(msgspec.Struct):
    prompt_tokens: _Count
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class EngineError(msgspec.Struct):
    message: str
    code: int | str | None = None
    param: str | None = None

    def as_api_error(self, status: int | None = None) -> ApiError:
        code = self.code
        status = status or (code if isinstance(code, int) and 400 <= code < 600 else 500)
        # Only the engine can count a prompt with media, and agents compact on this error.
        kind = "context_length_exceeded" if _TOO_LONG.search(self.message) else None
        return ApiError(status, self.message, code=kind, field=self.param)


class _Reply(msgspec.Struct):
    choices: tuple[msgspec.Raw, ...] = ()
    usage: EngineUsage | None = None
    error: EngineError | None = None


_REPLY = msgspec.json.Decoder(_Reply)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NO_DETAILS = _Details()


def _parse(data: bytes) -> _Reply:
    try:
        return _REPLY.decode(data)
    except UNREADABLE:
        return _Reply()  # What the router cannot read is still the client's to judge.


def _usage(usage: EngineUsage) -> Usage:
    prompt, output = usage.prompt_tokens, usage.completion_tokens or 0
    cached = (usage.prompt_tokens_details or _NO_DETAILS).cached_tokens
    reasoning = (usage.completion_tokens_details or _NO_DETAILS).reasoning_tokens or 0
    # Dialects report differences of these.
    return Usage(prompt, cached and min(cached, prompt), output, min(reasoning, output))


def read_usage(body: bytes) -> Usage | None:
    usage = _parse(body).usage
    return _usage(usage) if usage else None


def read_error(status: int, body: bytes) -> ApiError:
    error = _parse(body).error or EngineError(f"The engine answered {status}.")
    return error.as_api_error(status if status >= 400 else 502)


def aborted() -> ApiError:
    return ApiError(502, "The engine aborted the request.", code="worker_lost")


def not_understood() -> ApiError:
    return ApiError(502, "The engine's reply was not understood.")


def read_event_error(event: bytes) -> ApiError | None:
    error = _parse(event.removeprefix(_DATA)).error
    return error.as_api_error() if error else None


def with_usage(body: bytes, usage: Usage) -> bytes:
    """An engine's reply or chunk that has usage, with the cache counts of `usage` in it."""
    try:
        fields: dict[str, Any] = _FIELDS.decode(body)
        fields["usage"] = counts = msgspec.json.decode(fields["usage"])
        counts["prompt_tokens_details"] = (counts.get("prompt_tokens_details") or {}) | {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": sum(usage.written_tokens.values()),
        }
        return msgspec.json.encode(fields)
    except UNREADABLE:
        return body


class EventStream:
    """Cuts an engine's stream into what the client should get.

    - Only whole events come out, so an error event can follow whatever has been sent.
    - Nothing comes out before the first data event, which vLLM sends with the first token. The
      comments that precede it would commit the reply while it can still be retried.
    - If that first event is an error, it is raised, to become the reply's status.
    - The usage event is read, and passed on only if the client asked for it, as `reported`.
    """

    __slots__ = (
        "_keeps_usage",
        "_partial",
        "_reported",
        "_sign",
        "_started",
        "complete",
        "opening_usage",
        "usage",
    )

    def __init__(self, keeps_usage: bool, reported: Callable[[Usage], Usage]) -> None:
        # The engine's own counts.
        self.usage: Usage | None = None
        self.opening_usage: Usage | None = None
        self.complete = False
        self._keeps_usage = keeps_usage
        self._reported = reported
        # Usage that rides on every chunk is worth reading only if it goes on to the client.
        self._sign = _USAGE_KEY if keeps_usage else b"[]"
        self._started = False
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        if self._partial or not data.endswith(_EVENT_END):
            data = self._whole_events(data)
        if not self._started:
            data = self._from_first_token(data)
        if data.find(self._sign) >= 0:
            data = self._take_usage(data)
        if data.endswith(_DONE):
            self.complete = True
        return data

    def _whole_events(self, data: bytes) -> bytes:
        searched = max(len(self._partial) - 1, 0)
        self._partial += data
        end = self._partial.rfind(_EVENT_END, searched)
        if end < 0:
            return b""
        whole = bytes(self._partial[: end + len(_EVENT_END)])
        del self._partial[: len(whole)]
        return whole

    def _from_first_token(self, data: bytes) -> bytes:
        while data and not data.startswith(_DATA):
            data = data.partition(b"\n")[2]
        if data:
            self._started = True
            first = data[len(_DATA) : data.index(_EVENT_END)]
            if first.find(b'"error"') >= 0 and (error := read_event_error(first)):
                raise error
            if first.find(_USAGE_KEY) >= 0:
                self.opening_usage = read_usage(first)
        return data

    def _take_usage(self, data: bytes) -> bytes:
        events = []
        for event in data.split(_EVENT_END):
            if _USAGE_KEY in event and (reply := _parse(event.removeprefix(_DATA))).usage:
                self.usage = _usage(reply.usage)
                if not (reply.choices or self._keeps_usage):
                    continue
                has_cache_counts = reply.usage.prompt_tokens_details or not reply.choices
                if has_cache_counts and (usage := self._reported(self.usage)).amended:
                    event = b"data: " + with_usage(event.removeprefix(_DATA), usage)
            events.append(event)
        return _EVENT_END.join(events)
