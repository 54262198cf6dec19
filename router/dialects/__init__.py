"""API dialects. Each turns a body into one `Request`, and words the engine's answer as a `Reply`.

Engines are only ever spoken to in vLLM's chat and completion formats, so equal prompts have equal
tokens whichever dialect they came in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from warmroute.router.core.outline import Finding
from warmroute.router.errors import ApiError
from warmroute.router.prompt.prompt import TOOLS, Kind, Marker
from warmroute.router.trace import Trace, new_trace

__all__ = ["PATHS", "TOOLS", "Kind", "Marker", "Reply", "Request", "Usage"]

PATHS: dict[Kind, str] = {"chat": "/v1/chat/completions", "completion": "/v1/completions"}


@dataclass(slots=True)
class Request:
    """What routing needs to know of a request, and what its engine will be sent."""

    # None for a call that generates nothing, whose prompt is not read.
    kind: Kind | None
    # As the client spelled it, so not yet known to exist.
    model: str | None
    # The top level of the engine's body, unparsed, without the fields that the router sets.
    fields: Mapping[str, msgspec.Raw]
    body_bytes: int
    streams: bool = False
    priority: int = 0
    client_salt: str | None = None
    markers: Sequence[Marker] = ()
    # What the client calls this conversation. Requests with one name have one home.
    conversation: bytes | None = None
    # The body's `max_tokens`, in a dialect where the end of the context may come first.
    loose_max_tokens: int | None = None
    # Where there is no `kind`: the engine's route, and about how many tokens it will compute.
    path: str | None = None
    estimated_tokens: int = 1
    trace: Trace = field(default_factory=new_trace)


@dataclass(slots=True)
class Usage:
    """A request's tokens."""

    # All of them, cached or not.
    prompt_tokens: int
    # None where the engine does not report it.
    cached_tokens: int | None
    output_tokens: int
    reasoning_tokens: int = 0
    # By lifetime in seconds, the tokens that were not cached and are now leased.
    written_tokens: Mapping[float, int] = field(default_factory=dict)
    # Whether the router has corrected or added to the engine's own counts.
    amended: bool = False


class Reply:
    """Words one request's answer. No method is called for an attempt that is then retried.

    A stream gets `begin`, `feed`, and `end` or `error_event`. Any other reply gets `whole`. The
    client has its last bytes only once `end` or `whole` has returned, so they may store things.
    """

    # An event that the client ignores, for long waits.
    ping: bytes | None = None
    stream_type = b"text/event-stream; charset=utf-8"
    # Whether `feed` is given the engine's closing usage event.
    keeps_usage = False
    # Set by `feed` if the engine's stream held an error that has not been passed on.
    failure: ApiError | None = None
    # Its own id, and that of an earlier reply whose prompt this one's is to be compared with.
    id = ""
    compared_id: str | None = None
    # Set before any method is called, if the request has been placed.
    finding: Finding | None = None

    def begin(self, expected: Usage) -> bytes:
        """At the first token. `expected` is the engine's count of the prompt if the request asked
        for `continuous_usage_stats`, and otherwise the router's prediction."""
        return b""

    def feed(self, events: bytes) -> bytes:
        """Takes whole events of the engine's stream."""
        return events

    async def end(self, usage: Usage) -> bytes:
        return b""

    def error_event(self, error: ApiError) -> bytes:
        raise NotImplementedError

    async def whole(self, body: bytes, usage: Usage) -> bytes:
        return body
