"""How the commands call engines and a running router."""

import functools
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

import click

from warmroute.cluster import ADMIN_KEY_VARIABLE, DEFAULT_PORT, router_url
from warmroute.cluster.errors import UserError


class Refused(OSError):
    """The server answered with an error."""

    def __init__(self, error: urllib.error.HTTPError) -> None:
        super().__init__(f"it answered {error.code} {error.reason}")
        self.status = error.code
        try:
            self.explanation: str | None = json.load(error)["error"]["message"]
        except (OSError, HTTPException, ValueError, LookupError, TypeError):
            self.explanation = None


class Rejected(UserError):
    """The router has turned one call down, and said why."""


def get_json(
    url: str, timeout_s: float = 5, key: str | None = None, method: str = "GET", body: Any = None
) -> Any:
    """Raises OSError, with a short cause, if the server does not answer with JSON."""
    # A proxy named in the environment is for the internet, not for a fleet's own servers.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with opener.open(request, timeout=timeout_s) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            raise Refused(error) from None
    except urllib.error.URLError as error:
        raise OSError(getattr(error.reason, "strerror", None) or error.reason) from None
    except (ValueError, HTTPException):
        raise OSError("its answer is not JSON") from None


class Admin:
    """Admin calls to a router. They raise UserError."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._key = os.environ.get(ADMIN_KEY_VARIABLE, "").strip()

    def call(self, method: str, path: str, body: Any = None, timeout_s: float = 60) -> Any:
        try:
            return get_json(self.url + path, timeout_s, self._key, method, body)
        except Refused as error:
            if error.status in (401, 403):
                raise UserError(
                    f"{self.url} refuses admin calls ({error}). "
                    f"Set {ADMIN_KEY_VARIABLE} to the `admin_key` in its configuration."
                ) from None
            if error.explanation and path != "/status":
                raise Rejected(error.explanation) from None
            raise self._absent(error) from None
        except OSError as error:
            raise self._absent(error) from None

    def status(self) -> dict[str, Any]:
        status = self.call("GET", "/status", timeout_s=30)
        if not isinstance(status, dict) or not {"region", "models"} <= status.keys():
            raise self._absent("another program answered")
        return status

    def _absent(self, cause: object) -> UserError:
        return UserError(
            f"no warmroute is running at {self.url} ({cause}). "
            "Start one with `warmroute up`, or name its port with --port."
        )


def admin_command(run: Callable[..., None]) -> click.Command:
    """Makes a command of a function whose first argument is an Admin."""

    @functools.wraps(run)
    def with_admin(host: str, port: int, **options: Any) -> None:
        run(Admin(router_url(host, port)), **options)

    epilog = f"If the router has an admin key, put it in {ADMIN_KEY_VARIABLE}."
    command = click.command(epilog=epilog)(with_admin)
    click.option("--port", type=click.IntRange(1, 65535), default=DEFAULT_PORT, show_default=True)(
        command
    )
    return click.option("--host", default="127.0.0.1", show_default=True)(command)
