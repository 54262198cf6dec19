"""The routers' Serve application. The workers have their own, which the leading router deploys.

Serve gives all that one application declares a single version, so this is what lets routers be
upgraded while engines keep their caches.
"""

import asyncio
import hashlib
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from warmroute.cluster import logs, ray_internals
from warmroute.cluster.blueprint import Blueprint
from warmroute.cluster.directory import Directory
from warmroute.cluster.errors import UserError
from warmroute.cluster.member import Member
from warmroute.workers.tasks import cancel

# The longest that a new router keeps its port closed while it learns the workers.
_CATCH_UP_S = 30


def routers(blueprint: Blueprint) -> serve.Application:
    deployment = serve.deployment(RouterReplica).options(
        name="router",
        num_replicas=blueprint.config.routers,
        # An old router stops only when a new one serves.
        max_surge_percent=25,
        **blueprint.deployment_options(),
    )
    return deployment.bind(blueprint)


class RouterReplica:
    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        # Imported here so that whoever only deploys does not pay for it.
        from warmroute.cluster.crew import Crew
        from warmroute.cluster.front_door import serving
        from warmroute.cluster.joining import joining_route
        from warmroute.cluster.router_settings import router_settings
        from warmroute.cluster.scaling import Scaling
        from warmroute.cluster.steward import Steward
        from warmroute.router.app import Router
        from warmroute.router.process import tune_process
        from warmroute.router.team import TeamSettings

        config = self._config = blueprint.config
        context = serve.get_replica_context()
        application = context.app_name
        logs.write_to(blueprint.log_folder, "router")
        if blueprint.is_local:
            ray_internals.keep_replica_on_loopback()
        elif config.port == await asyncio.to_thread(ray_internals.proxy_port):
            raise UserError(f"port {config.port} is that of Serve's proxy; choose another `port`")

        settings = router_settings(config, blueprint.chat_templates)
        fleet_id = None
        # On a cluster, even a single router meets its successor.
        if config.routers > 1 or not blueprint.is_local:
            settings = replace(settings, team=TeamSettings(host=ray.util.get_node_ip_address()))
            whose = f"{ray.get_runtime_context().gcs_address}/{application}"
            fleet_id = hashlib.sha256(whose.encode()).hexdigest()[:16]
        router = self._router = Router(settings)
        directory = self._directory = Directory(application)
        crew = Crew(application, blueprint)

        async with AsyncExitStack() as stack:
            await router.start([*Scaling(crew).routes, joining_route(directory, config.trust)])
            stack.push_async_callback(router.close)
            tune_process()
            await directory.read()
            self._tell_router()
            following = asyncio.create_task(directory.follow(self._tell_router))
            stack.push_async_callback(cancel, following)
            if fleet_id:
                me = Member("router", router.peer_address, version=crew.version)
                await stack.enter_async_context(directory.listing([me]))
            await self._catch_up()
            await stack.enter_async_context(serving(router, config.host, config.port, fleet_id))
            steward = Steward(crew, directory, router.fleet)
            stack.push_async_callback(cancel, asyncio.create_task(steward.run()))
            self._stack = stack.pop_all()

    async def __call__(self, request: Any) -> Any:
        """Only Serve's proxy comes this way."""
        from starlette.responses import PlainTextResponse

        return PlainTextResponse(f"warmroute's routers listen at port {self._config.port}.\n", 421)

    async def __del__(self) -> None:
        if hasattr(self, "_stack"):
            await self._stack.aclose()

    def _addresses(self, role: str) -> set[str]:
        return {member.address for member in self._directory.members if member.role == role}

    def _tell_router(self) -> None:
        self._router.set_agents(self._addresses("agent"))
        if peers := self._addresses("router"):
            self._router.set_peers(peers)

    async def _catch_up(self) -> None:
        """Otherwise it would answer 503 to requests that its siblings could serve."""
        deadline_s = time.monotonic() + _CATCH_UP_S
        while self._addresses("agent") and time.monotonic() < deadline_s:
            pools = self._router.fleet.pools.values()
            await asyncio.sleep(0.05)
            if pools and all(pool.reader or pool.problem for pool in pools):
                return
