"""A worker as a Serve replica. Requests go straight to its engine, and never through Serve."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from pathlib import Path

import ray

from warmroute.cluster import logs, ray_internals
from warmroute.cluster.directory import Directory
from warmroute.cluster.engines import Plan, Worker, run_worker

logger = logging.getLogger(__name__)


class WorkerReplica:
    async def __init__(  # type: ignore[misc]
        self, application: str, plan: Plan, version: str, log_folder: Path | None
    ) -> None:
        logs.write_to(log_folder, plan.name)
        if log_folder:
            ray_internals.keep_replica_on_loopback()
        async with AsyncExitStack() as stack:
            worker = await stack.enter_async_context(
                run_worker(plan, ray.util.get_node_ip_address())
            )
            self._watch = asyncio.create_task(self._end_with_engine(worker))
            stack.callback(self._watch.cancel)
            # Once it is off the list, the routers drain it and then let go.
            stack.push_async_callback(worker.released)
            await stack.enter_async_context(Directory(application).listing(worker.members(version)))
            self._stack = stack.pop_all()

    async def __del__(self) -> None:
        if hasattr(self, "_stack"):
            await self._stack.aclose()

    async def _end_with_engine(self, worker: Worker) -> None:
        logger.error("%s", await worker.ended())
        # Serve replaces a dead replica at once, but an unhealthy one only after three checks.
        os._exit(1)
