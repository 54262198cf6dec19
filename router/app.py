"""The router as an ASGI application. It relays only the routes named here."""

import logging
import traceback
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import ceil
from time import monotonic, time
from typing import Any

from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from warmroute.router.asgi import Receive, Scope, Send, read_body, respond, while_connected
from warmroute.router.core.job import QueueLimits
from warmroute.router.dialects import Kind, openai
from warmroute.router.errors import ApiError
from warmroute.router.exchange import Exchange
from warmroute.router.fleet import Fleet
from warmroute.router.metrics import Metrics
from warmroute.router.salt import derive_salt
from warmroute.router.status import fleet_status

logger = logging.getLogger(__name__)

_KINDS = {path: kind for kind, path in openai.PATHS.items()}
_MODELS = "/v1/models"
# nginx's status for a client that left, which only the metrics ever see.
_CLIENT_LEFT = 499


@dataclass(frozen=True)
class RouterSettings:
    region: str = "local"
    max_body_bytes: int = 32 << 20
    queue: QueueLimits = field(default_factory=QueueLimits)
    # Template text by model name, for engines that do not use the model's own.
    chat_templates: Mapping[str, str] = field(default_factory=dict)


class Router:
    """Use it from one event loop, between `start` and `close`."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._created = int(time())

    async def start(self) -> None:
        self.fleet = Fleet(self._settings.queue, self._settings.chat_templates)
        self._metrics = Metrics(self.fleet)

    def set_agents(self, addresses: Collection[str]) -> None:
        """Follow these agents, each given as `host:port`, and no others."""
        self.fleet.set_agents(addresses)

    async def close(self) -> None:
        await self.fleet.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path, method = scope["path"], scope["method"]
        try:
            if method == "POST" and path in _KINDS:
                await self._generate(_KINDS[path], scope, receive, send)
            elif method in ("GET", "HEAD") and path not in _KINDS:
                await self._describe(path, send)
            else:
                raise _no_route(method, path)
        except ApiError as error:
            headers = [(b"allow", b"POST")] if error.status == 405 else []
            if error.retry_after_s is not None:
                headers.append((b"retry-after", b"%d" % max(ceil(error.retry_after_s), 1)))
            await respond(send, error.status, openai.error_body(error), headers)
        except Exception as error:
            # Serve silences its HTTP server's log. The message is left out: it may quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
            raise

    async def _generate(self, kind: Kind, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_s = monotonic()
        model_label, status = "", _CLIENT_LEFT
        try:
            body = await read_body(scope, receive, self._settings.max_body_bytes)
            if body is None:
                return
            request = openai.read_request(kind, body)
            model = self.fleet.find(request.model)
            model_label = model.pool.name
            # Every client is of one tenant, which has no salt of its own.
            salt = derive_salt(None, request.client_salt)
            region = self._settings.region
            exchange = Exchange(self._metrics, region, request, model, salt, send, arrived_s)
            status = await while_connected(receive, exchange.run()) or _CLIENT_LEFT
        except ApiError as error:
            status = error.status
            raise
        except Exception:
            status = 500
            raise
        finally:
            self._metrics.requests(model_label, status).inc()

    async def _describe(self, path: str, send: Send) -> None:
        if path == "/health":
            if not self.fleet.ready:
                raise ApiError(503, "No model is ready.", retry_after_s=1)
            await respond(send, 200, b'{"ready":true}')
        elif path == "/metrics":
            text = generate_latest(self._metrics.registry)
            await respond(send, 200, text, content_type=CONTENT_TYPE_PLAIN_0_0_4.encode())
        elif path == "/status":
            await respond(send, 200, encode(fleet_status(self._settings.region, self.fleet)))
        elif path == _MODELS:
            entries = [self._model_entry(name) for name in self.fleet.models]
            await respond(send, 200, encode({"object": "list", "data": entries}))
        elif path.startswith(_MODELS + "/"):
            await respond(send, 200, encode(self._model_entry(path.removeprefix(_MODELS + "/"))))
        else:
            raise _no_route("GET", path)

    def _model_entry(self, name: str) -> dict[str, Any]:
        pool, adapter = self.fleet.find(name)
        parent = pool.name if adapter else None
        return openai.model_entry(name, parent, pool.context_tokens, self._created)


def _no_route(method: str, path: str) -> ApiError:
    if path in _KINDS:
        return ApiError(405, f"{path} takes POST, not {method}.")
    return ApiError(404, f"There is no route {method} {path}.", code="unknown_url")
