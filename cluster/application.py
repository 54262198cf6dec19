"""The Serve application: one router, and a deployment of one replica for each worker.

A deployment each keeps a worker's name, and so its place on the ring, when its replica is replaced.
"""

import asyncio
import gc
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from warmroute.cluster import logs, ray_internals
from warmroute.cluster.config import Config
from warmroute.cluster.config_models import ModelConfig
from warmroute.cluster.deployments import APPLICATION, WORKER_PREFIX
from warmroute.cluster.engines import launch
from warmroute.cluster.roster import Roster
from warmroute.workers.agent import run_agents

logger = logging.getLogger(__name__)

_COMMON_OPTIONS: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    # The first start fails at its first error. Later replacements are tried without end.
    "max_constructor_retry_count": 1,
    # Serve learns that a replica has died only when it checks.
    "health_check_period_s": 1,
}
# How long a worker that is being stopped may take over its drain, before Serve kills it.
_MAX_DRAIN_S = 1800
# A full collection stalls every stream while it walks the digests and the vocabulary. At Python's
# default of 10 there is one every few hundred long prompts.
_MINOR_COLLECTIONS_PER_FULL = 200


@dataclass(frozen=True)
class Blueprint:
    """All that the application is built from, but for its roster."""

    config: Config
    chat_templates: Mapping[str, str]
    log_folder: Path

    def deploy(self, roster: Roster) -> None:
        """Has Serve start and stop what differs from the last roster. It does not wait for that."""
        engines = roster.workers(self.config)
        on_cpu = sum(getattr(engine, "engine", None) == "torch" for engine in engines.values())
        cpu_threads = max(1, (os.cpu_count() or 1) // max(1, on_cpu))
        workers = [
            ray_internals.versioned(serve.deployment(WorkerReplica), roster.versions.get(name, 0))
            .options(
                name=WORKER_PREFIX + name,
                ray_actor_options=_actor_options(0 if isinstance(engine, str) else engine.gpus),
                graceful_shutdown_timeout_s=_MAX_DRAIN_S,
                # Serve would otherwise begin by waiting 2 s for requests that never come its way.
                graceful_shutdown_wait_loop_s=0,
                **_COMMON_OPTIONS,
            )
            .bind(name, engine, cpu_threads, self.log_folder)
            for name, engine in engines.items()
        ]
        router = ray_internals.versioned(serve.deployment(RouterReplica), 0).options(
            name="router",
            ray_actor_options=_actor_options(0),
            user_config=roster.model_dump(),
            **_COMMON_OPTIONS,
        )
        serve.run_many(
            [serve.RunTarget(router.bind(self, workers), name=APPLICATION)],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )


def _actor_options(gpus: int) -> dict[str, Any]:
    # Without a runtime_env, each takes the deployer's, and would be replaced when that differs.
    return {"num_cpus": 0, "num_gpus": gpus, "runtime_env": {}}


class WorkerReplica:
    """An engine with its agents. Requests go straight to the engine, and never through Serve."""

    async def __init__(  # type: ignore[misc]
        self, name: str, engine: ModelConfig | str, cpu_threads: int, log_folder: Path
    ) -> None:
        """`engine` is what to launch, or the URL of one that is running."""
        logs.write_to(log_folder, name)
        ray_internals.keep_replica_on_loopback()
        async with AsyncExitStack() as stack:
            if isinstance(engine, str):
                url = engine
            else:
                url, wait = await stack.enter_async_context(launch(engine, cpu_threads))
                self._watch = asyncio.create_task(self._end_with_engine(wait))
                stack.callback(self._watch.cancel)
            self._agents = await stack.enter_async_context(run_agents(name, url))
            self._stack = stack.pop_all()
        for reason in {agent.blind_reason for agent in self._agents} - {None}:
            logger.warning("routed by the ring alone: %s", reason)

    def record_replica_metadata(self) -> dict[str, Any]:
        return {"agents": [agent.address for agent in self._agents]}

    async def __del__(self) -> None:
        if hasattr(self, "_stack"):
            # Serve has told the routers, which let go once they have drained the worker.
            for agent in self._agents:
                await agent.released()
            await self._stack.aclose()

    async def _end_with_engine(self, wait: Any) -> None:
        logger.error("%s", await wait())
        # Serve replaces a dead replica at once, but an unhealthy one only after three checks.
        os._exit(1)


@serve.ingress()
class RouterReplica:
    async def __init__(  # type: ignore[misc]
        self, blueprint: Blueprint, workers: Sequence[DeploymentHandle[Any]]
    ) -> None:
        """Being given `workers` is what makes them part of the application."""
        # Imported here so that the driver and the workers do not pay for it.
        from warmroute.cluster.router_settings import router_settings
        from warmroute.cluster.scaling import Scaling
        from warmroute.router.app import Router

        config = self._config = blueprint.config
        logs.write_to(blueprint.log_folder, "router")
        gc.set_threshold(*gc.get_threshold()[:2], _MINOR_COLLECTIONS_PER_FULL)
        ray_internals.keep_replica_on_loopback()
        self._router = Router(router_settings(config, blueprint.chat_templates))
        self._scaling = Scaling(config, blueprint.deploy)
        await self._router.start(self._scaling.routes)
        ray_internals.listen_without_proxy(self._router)
        self._follower = ray_internals.ReplicaFollower(APPLICATION, self._set_agents)

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this after the constructor, and with each new roster."""
        roster = Roster.model_validate(user_config)
        self._scaling.adopt(roster)
        self._follower.follow([WORKER_PREFIX + name for name in roster.workers(self._config)])

    def __serve_build_asgi_app__(self) -> Any:
        return self._router

    async def __del__(self) -> None:
        if hasattr(self, "_follower"):
            self._follower.stop()
            await self._router.close()

    def _set_agents(self, replicas: list[dict[str, Any]]) -> None:
        self._router.set_agents([agent for replica in replicas for agent in replica["agents"]])
