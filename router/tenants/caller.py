"""What a request's head says about its sender."""

import ipaddress
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import unquote_to_bytes, urlsplit

from warmroute.router.asgi import Scope

Headers = Mapping[bytes, bytes]

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip", b"via")


def header_keys(headers: Headers) -> Iterator[bytes]:
    """OpenAI's, Anthropic's and Gemini's."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield key.strip()
    for name in (b"x-api-key", b"x-goog-api-key"):
        if name in headers:
            yield headers[name]


def query_key(scope: Scope) -> bytes | None:
    """Gemini's `?key=`. A plus sign stays one: keys have no spaces, and people paste them raw."""
    _, found, rest = (b"&" + scope.get("query_string", b"")).partition(b"&key=")
    return unquote_to_bytes(rest.partition(b"&")[0]) if found else None


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def connected_on_loopback(scope: Scope) -> bool:
    # Not the client's address, which the HTTP server replaces with the one that a proxy names.
    return is_loopback((scope.get("server") or ("",))[0])


def is_local(scope: Scope, headers: Headers) -> bool:
    """Whether it began on this machine, and was meant for it.

    A page whose own name has been pointed at 127.0.0.1 still sends that name as the host.
    """
    return (
        connected_on_loopback(scope)
        and _names_loopback(b"//" + headers.get(b"host", b""))
        and not any(name in headers for name in _PROXY_HEADERS)
    )


def is_cross_site(headers: Headers) -> bool:
    """Whether a browser sent it for any page but the router's own."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")


def is_from_the_web(headers: Headers) -> bool:
    """Whether a browser sent it for a page that is neither on this machine nor part of an app."""
    origin = headers.get(b"origin", b"")
    # Any page can make its origin `null`, with a sandboxed frame.
    return origin.startswith((b"http:", b"https:", b"null")) and not _names_loopback(origin)


def _names_loopback(url: bytes) -> bool:
    try:
        return is_loopback(urlsplit(url.decode("latin-1")).hostname or "")
    except ValueError:
        return False
