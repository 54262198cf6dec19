"""Carries out the judgments of `core.health`: it sends the probes, and ejects and readmits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from msgspec.json import encode

from warmroute.router.core.health import PROBE_TOKENS, Fault, Health, Probe
from warmroute.router.dialects import PATHS
from warmroute.router.errors import ApiError
from warmroute.router.pool import Pool
from warmroute.router.relay import Relay, WorkerFailed

logger = logging.getLogger(__name__)

REVIEW_S = 0.5


async def keep_checking(pool: Pool) -> None:
    ejected: dict[str, Fault] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(REVIEW_S)
            if any(view.ejected for view in pool.workers.values()):
                for call in pool.calls:
                    if call.may_move and pool.workers[call.worker.name].ejected:
                        tasks.create_task(_move(call, call.may_move))
                        call.may_move = None
            if not pool.dispatcher.leads:
                ejected = {}
                continue
            health = pool.dispatcher.scheduler.health
            for probe in health.review(monotonic()):
                tasks.create_task(_probe(pool, health, probe))
            before, ejected = ejected, health.ejected
            for name in ejected.keys() - before.keys():
                logger.warning("Worker %s is %s, so it is ejected", name, ejected[name])
            for name in before.keys() - ejected.keys():
                logger.info("Worker %s is no longer ejected", name)
            if ejected.keys() != {name for name, view in pool.workers.items() if view.ejected}:
                pool.dispatcher.set_ejected(frozenset(ejected))


async def _move(call: Relay, may_move: Callable[[], Awaitable[bool]]) -> None:
    """A stream that cannot go on elsewhere stays, for as long as its engine sends anything."""
    try:
        if await may_move():
            call.abort()
    except Exception as error:
        # Its message may quote the prompt, and the checks must go on.
        logger.error("Cannot tell whether a stream can move: %s", type(error).__name__)


async def _probe(pool: Pool, health: Health, probe: Probe) -> None:
    body = {"model": pool.name, "prompt": "a", "max_tokens": PROBE_TOKENS, "ignore_eos": True}
    relay = Relay(pool, pool.workers[probe.worker].info)
    # Its own wait applies, and not the short one that ends the calls to an ejected worker.
    relay.silent_ticks = -(1 << 30)
    answered = True
    try:
        async with asyncio.timeout(probe.wait_s):
            await relay.post(PATHS["completion"], encode(body))
    except (TimeoutError, WorkerFailed):
        answered = False
    except ApiError:
        pass  # An engine that generates nothing, such as an embedding model's, refuses it.
    health.probed(probe.worker, answered, monotonic())
