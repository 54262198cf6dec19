"""Has Serve start, replace and stop a fleet's workers.

Each is an application of one replica. So it keeps its name, and with that its place on the ring,
when it is replaced, and no change to one touches another.
"""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

from ray import serve

from warmroute.cluster import ray_internals
from warmroute.cluster.blueprint import Blueprint
from warmroute.cluster.config_fields import revealed
from warmroute.cluster.config_models import ModelConfig
from warmroute.cluster.deployments import start_failure, worker_application
from warmroute.cluster.engines import Plan
from warmroute.cluster.roster import Roster
from warmroute.cluster.worker_replica import WorkerReplica

_ROSTER = b"roster"


class Crew:
    """Its coroutines raise HeadDown."""

    def __init__(self, application: str, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.config = blueprint.config
        # Routers with the same version want the same workers.
        self.version = self._digest([self._settings(entry, set()) for entry in self.config.models])
        self._application = application
        self._table = ray_internals.HeadTable(f"{application}/")
        self._changing = asyncio.Lock()

    async def roster(self) -> Roster:
        return Roster.model_validate_json((await self._table.get([_ROSTER])).get(_ROSTER, b"{}"))

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[Roster]:
        """Gives the roster, for the caller alone to change and `apply`."""
        async with self._changing:
            yield await self.roster()

    async def apply(self, roster: Roster, replace: Collection[str] = ()) -> None:
        """Starts the workers that are new, stops those that are spare, and replaces those named.
        It does not wait for them. A worker that stops is drained first."""
        wanted = roster.workers(self.config)
        new = {
            name: f"{self._fingerprint(entry)}.{secrets.token_hex(4)}"
            for name, entry in wanted.items()
            if name in replace or name not in roster.deployed
        }
        spare = roster.deployed.keys() - wanted.keys()
        await asyncio.to_thread(self._tell_serve, wanted, new, spare)
        roster.deployed = {name: new.get(name) or roster.deployed[name] for name in wanted}
        await self._table.put(_ROSTER, roster.model_dump_json().encode())

    def is_outdated(self, version: str, entry: ModelConfig) -> bool:
        return not version.startswith(self._fingerprint(entry))

    async def failures(self, names: Collection[str]) -> dict[str, str | None]:
        """For each of these workers that Serve has, the cause if it has failed to start."""
        applications = (await asyncio.to_thread(serve.status)).applications
        found = {
            name: applications.get(worker_application(self._application, name)) for name in names
        }
        return {
            name: start_failure(overview)
            for name, overview in found.items()
            if overview and overview.status != "DELETING"
        }

    def _settings(self, entry: ModelConfig, without: set[str]) -> list[Any]:
        # Without the defaults, a release that adds a key leaves the workers as they are.
        settings = entry.model_dump(mode="json", exclude=without, exclude_defaults=True)
        return [settings, revealed(entry.api_key)]

    def _fingerprint(self, entry: ModelConfig) -> str:
        return self._digest(self._settings(entry, {"workers", "max_workers"}))

    def _digest(self, settings: Any) -> str:
        return self.config.trust.sign(json.dumps(settings, sort_keys=True).encode())[:16]

    def _tell_serve(
        self, wanted: dict[str, ModelConfig], new: dict[str, str], spare: Collection[str]
    ) -> None:
        on_cpu = sum(entry.engine == "torch" for entry in wanted.values())
        targets = []
        for name, version in new.items():
            entry = wanted[name]
            plan = Plan(name, entry, self.config.trust, (os.cpu_count() or 1) // max(1, on_cpu))
            needs: dict[str, Any] = {"num_gpus": entry.gpus, "resources": entry.resources}
            if entry.accelerator:
                needs["accelerator_type"] = entry.accelerator
            deployment = serve.deployment(WorkerReplica).options(
                name="worker", **self.blueprint.deployment_options(**needs)
            )
            worker = deployment.bind(self._application, plan, version, self.blueprint.log_folder)
            targets.append(
                serve.RunTarget(worker, worker_application(self._application, name), None)
            )
        if targets:
            serve.run_many(
                targets,
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )
        for name in spare:
            serve.delete(worker_application(self._application, name), _blocking=False)
