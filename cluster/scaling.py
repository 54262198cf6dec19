"""The admin calls that change the Serve application: scaling a model, and restarting a worker.

They only tell Serve. A worker that Serve stops is drained before its engine ends.
"""

import asyncio
import re
from collections.abc import Callable
from typing import Annotated

import msgspec
import ray
from ray import serve

from warmroute.cluster.config import Config
from warmroute.cluster.config_models import MAX_WORKERS, ModelConfig
from warmroute.cluster.deployments import APPLICATION, start_failures
from warmroute.cluster.errors import UserError
from warmroute.cluster.preflight import check_gpus
from warmroute.cluster.roster import Roster
from warmroute.router.admin.workers import check_can_leave
from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.routes import Route, Visit


class _Scale(msgspec.Struct, forbid_unknown_fields=True):
    workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)]
    model: str | None = None


_SCALE = msgspec.json.Decoder(_Scale)


def _gpu_count() -> int:
    """Ray hides the machine's GPUs from a replica that has asked for none."""
    return int(ray.cluster_resources().get("GPU", 0))


class Scaling:
    def __init__(self, config: Config, deploy: Callable[[Roster], None]) -> None:
        self._config = config
        self._deploy = deploy
        self._roster = Roster.of(config)
        self._changing = asyncio.Lock()
        restart = re.compile("/admin/launched/(?P<worker>.+)/restart")
        self.routes = [
            Route("GET", "/admin/launched", self._list, error_body, "admin"),
            Route("POST", restart, self._restart, error_body, "admin"),
            Route("POST", "/admin/scale", self._scale, error_body, "admin"),
        ]

    def adopt(self, roster: Roster) -> None:
        """Serve's word may come after a later change of ours."""
        self._roster = max(roster, self._roster, key=lambda each: each.serial)

    def _launched(self, roster: Roster) -> dict[str, ModelConfig]:
        workers = roster.workers(self._config).items()
        return {name: engine for name, engine in workers if not isinstance(engine, str)}

    async def _list(self, visit: Visit) -> None:
        overview = (await asyncio.to_thread(serve.status)).applications[APPLICATION]
        failures = start_failures(overview)
        launched = [
            {"name": name, "model": entry.name, "problem": failures.get(name)}
            for name, entry in self._launched(self._roster).items()
        ]
        await visit.respond({"launched": launched})

    async def _restart(self, visit: Visit) -> None:
        name = visit.parameters["worker"]
        async with self._changing:
            roster = self._roster
            if name not in self._launched(roster):
                raise ApiError(404, f"warmroute has launched no worker named {name}.")
            check_can_leave(visit.gateway.fleet, [name])
            await self._apply(roster.changed(versions=roster.versions | {name: roster.serial + 1}))
        await visit.respond({"restarting": name})

    async def _scale(self, visit: Visit) -> None:
        wanted = decode(_SCALE, visit.body)
        async with self._changing:
            counts = list(self._roster.counts)
            counts[self._entry_of(wanted.model)] = wanted.workers
            try:
                await asyncio.to_thread(check_gpus, self._config, counts, _gpu_count)
            except UserError as error:
                raise ApiError(409, error.message) from None
            roster = self._roster.changed(counts=counts)
            before, after = self._launched(self._roster), self._launched(roster)
            removed = [name for name in before if name not in after]
            check_can_leave(visit.gateway.fleet, removed)
            await self._apply(roster)
        await visit.respond({"added": [n for n in after if n not in before], "removed": removed})

    def _entry_of(self, model: str | None) -> int:
        entries = {entry.name: at for at, entry in enumerate(self._config.models) if entry.engine}
        if not entries:
            raise ApiError(409, "Every engine here is attached, so there is nothing to scale.")
        if model is None and len(entries) == 1:
            (model,) = entries
        if model not in entries:
            raise ApiError(400, f"Name one of the launched models: {', '.join(entries)}.")
        return entries[model]

    async def _apply(self, roster: Roster) -> None:
        await asyncio.to_thread(self._deploy, roster)
        self.adopt(roster)
