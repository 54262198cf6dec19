"""The Serve application: one router, and a deployment of one replica for each worker.

A deployment each keeps a worker's name, and so its place on the ring, when its replica is replaced.
"""

import asyncio
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from warmroute.cluster import logs, ray_internals
from warmroute.cluster.config import Config, ModelConfig
from warmroute.cluster.engines import launch
from warmroute.router.core.job import QueueLimits
from warmroute.router.store import StoreSettings
from warmroute.router.tenants import TenantSettings, TenantsSettings
from warmroute.workers.agent import run_agents

logger = logging.getLogger(__name__)

_COMMON_OPTIONS: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    # The first start fails at its first error. Later replacements are tried without end.
    "max_constructor_retry_count": 1,
    # Serve learns that a replica has died only when it checks.
    "health_check_period_s": 1,
}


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
            await self._stack.aclose()

    async def _end_with_engine(self, wait: Any) -> None:
        logger.error("%s", await wait())
        # Serve replaces a dead replica at once, but an unhealthy one only after three checks.
        os._exit(1)


@serve.ingress()
class RouterReplica:
    async def __init__(  # type: ignore[misc]
        self,
        config: Config,
        chat_templates: Mapping[str, str],
        log_folder: Path,
        workers: Sequence[DeploymentHandle[Any]],
    ) -> None:
        # Imported here so that the driver and the workers do not pay for it.
        from warmroute.router.app import Router, RouterSettings

        logs.write_to(log_folder, "router")
        ray_internals.keep_replica_on_loopback()
        settings = RouterSettings(
            region=config.region,
            max_body_bytes=int(config.max_body_bytes),
            queue=QueueLimits(config.queue.max_wait_s, int(config.queue.max_bytes)),
            chat_templates=chat_templates,
            min_lease_tokens=config.min_lease_tokens,
            tenants=tenants_settings(config),
            store=StoreSettings(config.store, config.keep_responses_days * 86400),
        )
        self._router = Router(settings)
        await self._router.start()
        ray_internals.listen_without_proxy(self._router)
        self._stop_following = ray_internals.follow_replicas(workers, self._set_agents)

    def __serve_build_asgi_app__(self) -> Any:
        return self._router

    async def __del__(self) -> None:
        if hasattr(self, "_stop_following"):
            self._stop_following()
            await self._router.close()

    def _set_agents(self, replicas: list[dict[str, Any]]) -> None:
        self._router.set_agents([agent for replica in replicas for agent in replica["agents"]])


def tenants_settings(config: Config) -> TenantsSettings:
    admin_key = config.admin_key.get_secret_value() if config.admin_key else None
    if not config.tenants:
        return TenantsSettings(admin_key=admin_key)
    assert config.secret, "the driver fills it in"
    all_weight = sum(tenant.weight for tenant in config.tenants)
    tenants = [
        TenantSettings(
            tenant.name,
            [key.get_secret_value() for key in tenant.keys],
            tenant.weight,
            tenant.weight / all_weight if tenant.lease_share is None else tenant.lease_share,
            tenant.requests_per_minute,
            tenant.tokens_per_minute,
        )
        for tenant in config.tenants
    ]
    return TenantsSettings(tenants, config.secret.get_secret_value(), admin_key)


def plan_workers(config: Config) -> dict[str, ModelConfig | str]:
    """Each worker's name, with what it launches or the URL that it attaches to."""
    workers: dict[str, ModelConfig | str] = {}

    def add(wanted: str, engine: ModelConfig | str) -> None:
        # A name goes into a reply header, a file's name and a deployment's.
        name = re.sub(r"[^A-Za-z0-9.:_-]+", "-", wanted)[-80:]
        workers[f"{name}-{len(workers)}" if name in workers else name] = engine

    for entry in config.models:
        for url in entry.attach:
            add(url.partition("://")[2], url)
        for index in range(entry.workers):
            add(f"{Path(entry.name).name}-{index}", entry)
    return workers


def build_application(
    config: Config, chat_templates: Mapping[str, str], log_folder: Path
) -> serve.Application:
    on_cpu = sum(entry.workers for entry in config.models if entry.engine == "torch")
    cpu_threads = max(1, (os.cpu_count() or 1) // max(1, on_cpu))
    workers = [
        serve.deployment(WorkerReplica)
        .options(
            name=f"worker-{name}",
            ray_actor_options={
                "num_cpus": 0,
                "num_gpus": 0 if isinstance(engine, str) else engine.gpus,
            },
            **_COMMON_OPTIONS,
        )
        .bind(name, engine, cpu_threads, log_folder)
        for name, engine in plan_workers(config).items()
    ]
    router = serve.deployment(RouterReplica).options(
        name="router", ray_actor_options={"num_cpus": 0}, **_COMMON_OPTIONS
    )
    return router.bind(config, chat_templates, log_folder, workers)
