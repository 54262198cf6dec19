"""A request's id and W3C trace context, on their way to engines and back to the client."""

import re
from collections.abc import Mapping
from random import getrandbits

from msgspec import Struct

_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
# Only a later version may have more fields, and no id may be all zeros.
_TRACEPARENT = re.compile(
    rb"(?!ff|00.{53}.)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    rb"(?:-[!-~]{0,200})?"
)
_TRACESTATE = re.compile(rb"[ -~]{1,512}")
# Some of vLLM's KV connectors read a peer's address out of a request's id.
_PLAIN = bytes.maketrans(b"_.:/+=@", b"-------")


class Trace(Struct, gc=False):
    request_id: bytes
    # For every reply to the request, errors too.
    headers: tuple[tuple[bytes, bytes], ...] = ()
    # The client's `traceparent` and `tracestate`, if they are valid.
    context: tuple[tuple[bytes, bytes], ...] = ()

    def engine_lines(self) -> bytes:
        """Whole header lines for one call. An engine tells calls apart by id, so each has its own,
        which no client can foresee."""
        plain = self.request_id.translate(_PLAIN)
        lines = b"X-Request-Id: %b-%016x\r\n" % (plain, getrandbits(64))
        for header in self.context:
            lines += b"%b: %b\r\n" % header
        return lines


def new_trace() -> Trace:
    return Trace(b"req_%024x" % getrandbits(96))


def read_trace(headers: Mapping[bytes, bytes], path: str = "") -> Trace:
    """An id or a context that is not valid is ignored, as the W3C asks."""
    given = headers.get(b"x-client-request-id") or headers.get(b"x-request-id")
    given = given or headers.get(b"request-id")
    trace = Trace(given) if given and _ID.fullmatch(given) else new_trace()
    trace.headers = ((b"x-request-id", trace.request_id),)
    if b"anthropic-version" in headers or path.startswith("/v1/messages"):
        trace.headers += ((b"request-id", trace.request_id),)
    if (parent := headers.get(b"traceparent")) and _TRACEPARENT.fullmatch(parent):
        trace.context = ((b"traceparent", parent),)
        if (state := headers.get(b"tracestate")) and _TRACESTATE.fullmatch(state):
            trace.context += ((b"tracestate", state),)
    return trace
