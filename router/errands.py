"""Runs the scheduler's errands, each a one-token completion of a prefix that it wants cached."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from typing import Any, cast

import msgspec

from warmroute.protos.heartbeat_pb2 import UNCERTAIN
from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.router.core.job import Errand
from warmroute.router.dialects import PATHS, Usage
from warmroute.router.dialects.engine_reply import read_usage
from warmroute.router.errors import ApiError
from warmroute.router.pool import Pool
from warmroute.router.prompt import Content
from warmroute.router.relay import Relay, WorkerFailed

logger = logging.getLogger(__name__)

# A source holds the blocks that it has offered for 30 s, unless the receiver asks for longer.
_MAX_COPY_S = 60.0


class _Offer(msgspec.Struct):
    """A holder's reply, with the ticket by which another engine reads the prompt's blocks."""

    kv_transfer_params: dict[str, Any]


async def run_errand(pool: Pool, errand: Errand) -> None:
    usage, outcome, started_s = None, "failed", monotonic()
    try:
        body = await _completion(pool, errand)
        if errand.source and (usage := await _copy(pool, errand.source, errand.worker, body)):
            outcome = "copied"
        else:
            if pool.workers[errand.worker].knowledge == UNCERTAIN:
                body |= RELEARN_FIELDS
            usage = read_usage(await _post(pool, errand.worker, body))
            outcome = "computed"
    except WorkerFailed as failure:
        if not failure.answered:
            pool.dispatcher.suspect(failure.worker)
    except Exception as error:
        # Its message may quote the prompt.
        cause = f"status {error.status}" if isinstance(error, ApiError) else type(error).__name__
        logger.warning("An errand (%s) on %s failed with %s", errand.reason, errand.worker, cause)
    finally:
        tally = pool.errands[errand.reason, outcome]
        tally.count += 1
        tally.took_s += monotonic() - started_s
        if usage:
            tally.computed_tokens += usage.prompt_tokens - (usage.cached_tokens or 0)
        pool.dispatcher.finish(errand.job, usage)


async def _completion(pool: Pool, errand: Errand) -> dict[str, Any]:
    content = cast(Content, errand.job.content)
    tokens = (await content.tokens())[: errand.job.prompt_tokens]
    body = {"model": content.adapter or pool.name, "prompt": list(tokens), "max_tokens": 1}
    return body if content.salt is None else body | {"cache_salt": content.salt}


async def _copy(pool: Pool, source: str, worker: str, body: dict[str, Any]) -> Usage | None:
    """Has `worker` read the blocks from `source` through NIXL. None if that did not work."""
    with suppress(WorkerFailed, ApiError, msgspec.DecodeError, TimeoutError):
        asking = body | {"kv_transfer_params": {"do_remote_decode": True}}
        ticket = msgspec.json.decode(await _post(pool, source, asking), type=_Offer)
        async with asyncio.timeout(_MAX_COPY_S):
            return read_usage(await _post(pool, worker, body | msgspec.structs.asdict(ticket)))
    return None


async def _post(pool: Pool, worker: str, body: dict[str, Any]) -> bytes:
    relay = Relay(pool, pool.workers[worker].info)
    return await relay.post(PATHS["completion"], msgspec.json.encode(body))
