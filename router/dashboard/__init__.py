"""The dashboard: a page that holds no data, and the admin calls that it polls."""

import re
from base64 import b64encode
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from importlib.resources import files
from time import monotonic
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from warmroute.router.asgi import Header, respond
from warmroute.router.dashboard.snapshot import describe_request, snapshot
from warmroute.router.diagnosis.journal import RECENT_REQUESTS, Journal
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.routes import Route, Visit

# However many pages are open, the router describes its fleet no more often than this.
_FRESH_S = 1.0
_SCRIPTS = ("parts.js", "charts.js", "panels.js", "page.js")


def routes(journal: Journal, status: Callable[[], dict[str, Any]]) -> list[Route]:
    """`status` gives the body of `GET /status`."""
    latest = -_FRESH_S, b""

    async def show_fleet(visit: Visit) -> None:
        nonlocal latest
        if (now_s := monotonic()) - latest[0] >= _FRESH_S:
            latest = now_s, encode(snapshot(visit.gateway.fleet, journal, status(), now_s))
        await visit.respond(Raw(latest[1]))

    async def show_request(visit: Visit) -> None:
        wanted, now_s = visit.parameters["id"], monotonic()
        found = [entry for entry in journal.recent if entry.request_id == wanted]
        if not found:
            raise ApiError(404, f"None of the last {RECENT_REQUESTS:,} requests has that id.")
        await visit.respond({"attempts": [describe_request(each, now_s) for each in found[-8:]]})

    return [
        Route("GET", "/dashboard", _show_page, error_body, "anyone"),
        Route("GET", "/admin/dashboard", show_fleet, error_body, "admin"),
        Route("GET", re.compile("/admin/requests/(?P<id>.+)"), show_request, error_body, "admin"),
    ]


async def _show_page(visit: Visit) -> None:
    page, headers = _page()
    await respond(visit.send, 200, page, headers, b"text/html; charset=utf-8")


@cache
def _page() -> tuple[bytes, list[Header]]:
    """One file, whose policy lets nothing run but its own script, and no text become markup."""

    def read(name: str) -> bytes:
        return files(__name__).joinpath(name).read_bytes()

    def source(text: bytes) -> bytes:
        return b"'sha256-%b'" % b64encode(sha256(text).digest())

    style, script = (
        # A browser hashes the text with its line ends changed, as a checkout may have too.
        text.replace(b"\r\n", b"\n")
        for text in (read("page.css"), b"\n".join(map(read, _SCRIPTS)))
    )
    page = read("page.html").replace(b"<style></style>", b"<style>%b</style>" % style)
    page = page.replace(b"</script>", script + b"</script>")
    policy = (
        b"default-src 'none'; script-src %b; style-src %b; connect-src 'self'; img-src data:; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'" % (source(script), source(style))
    )
    return page, [
        (b"content-security-policy", policy),
        (b"x-content-type-options", b"nosniff"),
        (b"referrer-policy", b"no-referrer"),
        (b"cache-control", b"no-cache"),
    ]
