"""Reads usage and errors out of an engine's replies, and leaves the other bytes unparsed."""

import msgspec

from warmroute.router.dialects import Usage
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError

_EVENT_END = b"\n\n"
_DATA = b"data:"
_DONE = b"[DONE]\n\n"
# Generated text cannot spell this, since a quote inside a JSON string is escaped.
_USAGE_KEY = b'"prompt_tokens"'


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Error(msgspec.Struct):
    message: str
    code: int | str | None = None


class _Reply(msgspec.Struct):
    choices: tuple[msgspec.Raw, ...] = ()
    usage: _Usage | None = None
    error: _Error | None = None


_REPLY = msgspec.json.Decoder(_Reply)


def _parse(data: bytes) -> _Reply:
    try:
        return _REPLY.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _Reply()  # What the router cannot read is still the client's to judge.


def _usage(usage: _Usage) -> Usage:
    cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens
    return Usage(usage.prompt_tokens, cached_tokens, usage.completion_tokens or 0)


def read_usage(body: bytes) -> Usage | None:
    usage = _parse(body).usage
    return _usage(usage) if usage else None


def read_error(status: int, body: bytes) -> ApiError:
    error = _parse(body).error
    return ApiError(status, error.message if error else f"The engine answered {status}.")


def error_event(error: ApiError) -> bytes:
    return b"data: " + error_body(error) + _EVENT_END


class EventStream:
    """Cuts an engine's stream into what the client should get.

    - Only whole events come out, so an error event can follow whatever has been sent.
    - Nothing comes out before the first data event, which vLLM sends with the first token. The
      comments that precede it would commit the reply while it can still be retried.
    - If that first event is an error, it is raised, to become the reply's status.
    - The usage event is read, and passed on only if the client asked for it.
    """

    __slots__ = ("_keeps_usage", "_partial", "_started", "complete", "usage")

    def __init__(self, keeps_usage: bool) -> None:
        self.usage: Usage | None = None
        self.complete = False
        self._keeps_usage = keeps_usage
        self._started = False
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        if self._partial or not data.endswith(_EVENT_END):
            data = self._whole_events(data)
        if not self._started:
            data = self._from_first_token(data)
        if _USAGE_KEY in data:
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
            if b'"error"' in first and (error := _parse(first).error):
                code = error.code
                status = code if isinstance(code, int) and 400 <= code < 600 else 500
                raise ApiError(status, error.message)
        return data

    def _take_usage(self, data: bytes) -> bytes:
        events = []
        for event in data.split(_EVENT_END):
            if _USAGE_KEY in event and (reply := _parse(event.removeprefix(_DATA))).usage:
                self.usage = _usage(reply.usage)
                if not (reply.choices or self._keeps_usage):
                    continue
            events.append(event)
        return _EVENT_END.join(events)
