"""The fleet as `GET /status` describes it."""

import os
from operator import itemgetter
from typing import Any

from warmroute.protos.heartbeat_pb2 import Knowledge
from warmroute.router.core.view import WorkerView
from warmroute.router.fleet import Fleet
from warmroute.router.pool import Pool


def fleet_status(region: str, fleet: Fleet) -> dict[str, Any]:
    models = [_model_status(pool, fleet) for _, pool in sorted(fleet.pools.items())]
    return {"region": region, "pid": os.getpid(), "ready": fleet.ready, "models": models}


def _model_status(pool: Pool, fleet: Fleet) -> dict[str, Any]:
    names = {name: model.adapter for name, model in fleet.models.items() if model.pool is pool}
    return {
        "name": pool.name,
        "aliases": [name for name, adapter in names.items() if not adapter and name != pool.name],
        "adapters": [name for name, adapter in names.items() if adapter],
        "ready": pool.ready,
        "problem": pool.problem,
        "queued": pool.dispatcher.scheduler.queued,
        "workers": sorted(map(worker_status, pool.present()), key=itemgetter("name")),
    }


def worker_status(view: WorkerView) -> dict[str, Any]:
    return {
        "name": view.info.name,
        "url": view.info.url,
        "usable": view.usable and not view.handed_over,
        "ejected": view.ejected,
        "state": _state(view),
        "knowledge": Knowledge.Name(view.knowledge).lower(),
        "in_flight": view.in_flight,
        "running": view.load.running,
        "waiting": view.load.waiting,
        "kv_usage": view.load.kv_usage,
        "block_size": view.info.block_size,
        "resident_blocks": view.resident_blocks,
        "capacity_blocks": view.info.capacity_blocks,
        "leased_blocks": view.leased_blocks,
        "draining": view.draining,
        "copies_kv": view.info.copies_kv,
    }


def _state(view: WorkerView) -> str:
    if not view.usable:
        return "down"
    if view.ejected:
        return "ejected"
    if view.draining:
        return "drained" if view.drained else "draining"
    return "warming" if view.warming else "up"
