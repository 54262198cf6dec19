"""Runs a worker outside Ray, and keeps it on the routers' list until it is told to stop."""

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address as parse_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import uvloop

from warmroute.cluster import SECRET_VARIABLE, logs, machine, preflight
from warmroute.cluster.config_fields import base_url, ip_address, revealed
from warmroute.cluster.config_loader import load_config
from warmroute.cluster.engines import Plan, Worker, run_worker
from warmroute.cluster.errors import UserError
from warmroute.cluster.member import RENEW_S, signed_text
from warmroute.cluster.roster import groups
from warmroute.protos.trust import Trust
from warmroute.workers.errors import EngineError
from warmroute.workers.guard import key_headers

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_CALL_WAIT_S = 10


def host_worker(
    config_path: Path | None,
    flags: Mapping[str, Any],
    router: str,
    name: str | None,
    host: str | None,
    port: int,
) -> None:
    config = load_config(config_path, flags)
    if len(found := groups(config)) != 1:
        raise UserError(f"{config_path} names {len(found)} models or engines; a worker has one")
    ((group, entry),) = found.items()
    secret = revealed(config.secret) or os.getenv(SECRET_VARIABLE, "")
    if not secret.strip():
        raise UserError(f"set {SECRET_VARIABLE} to the `secret` in the fleet's configuration")
    name = name or (group if entry.attach else socket.gethostname())
    if not re.fullmatch(r"[A-Za-z0-9.:_-]{1,76}", name):
        raise UserError(f"--name: {name!r} is not up to 76 letters, digits, `.`, `:`, `_` and `-`")
    try:
        router = base_url(router)
        host = ip_address(host) if host else _address_towards(router)
        if parse_address(host).is_unspecified:
            raise ValueError(
                f"--host: routers cannot dial {host}; name one of this host's addresses"
            )
        for url in entry.attach:
            if parse_address(_address_towards(url)).is_loopback > parse_address(host).is_loopback:
                raise ValueError(f"--attach: routers cannot reach {url}; give it as they see it")
    except ValueError as error:
        raise UserError(str(error)) from None
    logs.write_to(None, name)
    if not entry.attach:
        preflight.check_engine(entry)
        preflight.check_gpus(entry.gpus, machine.gpu_count)
    plan = Plan(name, entry, Trust(secret.strip()), os.cpu_count() or 1, port)
    with suppress(asyncio.CancelledError):
        uvloop.run(_Host(plan, router).run(host))


def _address_towards(url: str) -> str:
    """This machine's address on the way to a server. No packet is sent."""
    try:
        family, _, _, _, address = socket.getaddrinfo(urlsplit(url).hostname, 1)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ValueError(f"cannot find {url}: {error.strerror}") from None


class _Host:
    def __init__(self, plan: Plan, router: str) -> None:
        self._plan = plan
        self._router = router
        self._stop = asyncio.Event()
        self._has_joined = False

    async def run(self, host: str) -> None:
        # A wrong secret should not wait for a model to load.
        await self._call("join", [])
        if self._plan.entry.attach:
            await asyncio.to_thread(preflight.served_names, self._plan.entry)
        else:
            preflight.download(self._plan.entry, logger.info)
        main = asyncio.current_task()
        assert main is not None

        def on_signal() -> None:
            if self._stop.is_set() or not self._has_joined:
                main.cancel()
            self._stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        try:
            async with run_worker(self._plan, host) as worker:
                ended = asyncio.ensure_future(worker.ended())
                staying = asyncio.create_task(self._stay(worker))
                try:
                    await asyncio.wait([ended, staying], return_when=asyncio.FIRST_COMPLETED)
                    if ended.done():
                        raise UserError(ended.result())
                    staying.result()
                finally:
                    ended.cancel()
                    staying.cancel()
        except (EngineError, OSError) as error:
            raise UserError(str(error)) from None

    async def _stay(self, worker: Worker) -> None:
        problem: str | None = "not yet asked"
        while not self._stop.is_set():
            earlier, problem = problem, await self._call("join", worker.members())
            if problem and problem != earlier:
                logger.warning("Cannot reach %s, and will keep trying: %s", self._router, problem)
            elif earlier and not problem:
                self._has_joined = True
                logger.info("%s has joined the fleet at %s", self._plan.name, self._router)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _RETRY_S if problem else RENEW_S)
        logger.info("Draining. Another Ctrl-C stops at once")
        # If this fails, the entry expires, with the same result.
        await self._call("leave", worker.members())
        await worker.released()
        logger.info("%s has left the fleet", self._plan.name)

    async def _call(self, action: str, members: object) -> str | None:
        """Returns a problem that may pass. Raises UserError for one that will not."""
        path, body = f"/fleet/{action}", msgspec.json.encode(members)
        headers = key_headers(self._plan.trust.sign(signed_text(path, body)))
        timeout = aiohttp.ClientTimeout(total=_CALL_WAIT_S)
        try:
            async with aiohttp.request(
                "POST", self._router + path, data=body, headers=headers, timeout=timeout
            ) as reply:
                if reply.ok:
                    return None
                text = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(error) or "no answer in time"
        try:
            problem = str(msgspec.json.decode(text)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            problem = f"it answered {reply.status} {reply.reason}"
        if reply.status < 500 and not self._has_joined:
            raise UserError(f"cannot join the fleet at {self._router}: {problem}")
        return problem
