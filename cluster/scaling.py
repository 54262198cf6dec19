"""The admin calls that change the workers: scaling a model, and restarting a worker.

They only tell Serve. A worker that Serve stops is drained before its engine ends.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
import ray

from warmroute.cluster.config_models import MAX_WORKERS, ModelConfig
from warmroute.cluster.crew import Crew
from warmroute.cluster.errors import UserError
from warmroute.cluster.preflight import check_gpus
from warmroute.cluster.ray_internals import HeadDown
from warmroute.cluster.roster import Roster, groups
from warmroute.router.admin.workers import check_can_leave
from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.routes import Route, Visit

_HEAD_WAIT_S = 45


class _Scale(msgspec.Struct, forbid_unknown_fields=True):
    workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)]
    model: str | None = None


_SCALE = msgspec.json.Decoder(_Scale)


def _gpu_count() -> int:
    """Ray hides the machine's GPUs from a replica that has asked for none."""
    return int(ray.cluster_resources().get("GPU", 0))


class Scaling:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._config = crew.config
        self.routes = [
            self._route("GET", "/admin/launched", self._list),
            self._route(
                "POST", re.compile("/admin/launched/(?P<worker>.+)/restart"), self._restart
            ),
            self._route("POST", "/admin/scale", self._scale),
        ]

    def _route(
        self,
        method: str,
        path: str | re.Pattern[str],
        answer: Callable[[Visit, Roster], Awaitable[Any]],
    ) -> Route:
        async def handle(visit: Visit) -> None:
            try:
                async with asyncio.timeout(_HEAD_WAIT_S), self._crew.changing() as roster:
                    reply = await answer(visit, roster)
            except (HeadDown, TimeoutError):
                message = "Ray's head is down, so workers cannot be started or stopped."
                raise ApiError(503, message, retry_after_s=5) from None
            await visit.respond(reply)

        return Route(method, path, handle, error_body, "admin")

    def _launched(self, roster: Roster) -> dict[str, ModelConfig]:
        workers = roster.workers(self._config).items()
        return {name: entry for name, entry in workers if not entry.attach}

    async def _list(self, visit: Visit, roster: Roster) -> Any:
        workers = self._launched(roster)
        failures = await self._crew.failures(workers)
        launched = [
            {"name": name, "model": entry.name, "problem": failures.get(name)}
            for name, entry in workers.items()
        ]
        return {"launched": launched}

    async def _restart(self, visit: Visit, roster: Roster) -> Any:
        name = visit.parameters["worker"]
        if name not in self._launched(roster):
            raise ApiError(404, f"warmroute has launched no worker named {name}.")
        check_can_leave(visit.gateway.fleet, [name])
        await self._crew.apply(roster, replace=[name])
        return {"restarting": name}

    async def _scale(self, visit: Visit, roster: Roster) -> Any:
        wanted = decode(_SCALE, visit.body)
        group, entry = self._group_of(wanted.model)
        if entry.max_workers and not entry.workers <= wanted.workers <= entry.max_workers:
            bounds = f"{entry.workers} and {entry.max_workers}"
            raise ApiError(409, f"{group} scales by itself, between {bounds} workers.")
        before = self._launched(roster)
        roster.scaled[group] = entry.workers, wanted.workers
        after = self._launched(roster)
        # A cluster may add machines for workers that wait.
        if self._crew.blueprint.is_local:
            try:
                gpus = sum(entry.gpus for entry in after.values())
                await asyncio.to_thread(check_gpus, gpus, _gpu_count)
            except UserError as error:
                raise ApiError(409, error.message) from None
        removed = [name for name in before if name not in after]
        check_can_leave(visit.gateway.fleet, removed)
        await self._crew.apply(roster)
        return {"added": [name for name in after if name not in before], "removed": removed}

    def _group_of(self, model: str | None) -> tuple[str, ModelConfig]:
        launched = {
            entry.group or entry.name: (group, entry)
            for group, entry in groups(self._config).items()
            if not entry.attach
        }
        if not launched:
            raise ApiError(409, "Every engine here is attached, so there is nothing to scale.")
        same_model = [each for each in launched.values() if model in (None, each[1].name)]
        if len(same_model) == 1:
            return same_model[0]
        if model not in launched:
            raise ApiError(400, f"Name one of the launched models: {', '.join(launched)}.")
        return launched[model]
