"""Keeps strangers out of an engine that other machines can reach.

vLLM's own `--api-key` guards only the paths under /v1, /v2, /inference and /cohere. It leaves
/invocations, which generates, and /tokenize, /metrics and /kv_event_sources open.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

KEY_VARIABLE = "WARMROUTE_ENGINE_KEY"


def key_headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def has_key(authorization: bytes, key: str) -> bool:
    return hmac.compare_digest(authorization, f"Bearer {key}".encode())


class Guard:
    """ASGI middleware for vLLM's `--middleware`. Every route needs the key."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        # Not an argument of the command, which every user of the machine can read.
        self._key = os.environ[KEY_VARIABLE]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        authorization = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or has_key(authorization, self._key):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await send({"type": "websocket.close"})
