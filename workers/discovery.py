"""Reads what an engine serves, its caches and its load from vLLM's HTTP routes."""

import asyncio
import re
import socket
import time
from collections import defaultdict
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from warmroute.protos.heartbeat_pb2 import Load
from warmroute.workers.errors import EngineError

# Parsing only these lines is a hundredth of the work of parsing the page.
_WANTED_METRICS = re.compile(
    r"^vllm:(?:cache_config_info|num_requests_(?:running|waiting)|(?:kv|gpu)_cache_usage_perc)\{.*",
    re.MULTILINE,
)
# vLLM registers this only with a NIXL connector.
_NIXL_METRIC = "\nvllm:nixl_num_failed_transfers_total{"
_ANY_INTERFACE = re.compile(r"^tcp://(?:\*|0\.0\.0\.0|\[?::\]?)(?=:\d+$)")
_HOW_TO_PUBLISH = (
    """start vLLM with --kv-events-config '{"enable_kv_cache_events": true, """
    """"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}'"""
)


@dataclass(frozen=True)
class EventSource:
    endpoint: str
    replay_endpoint: str | None


@dataclass(frozen=True)
class Cache:
    """All that a mirror is built on: if any of it changes, the mirror is of another cache."""

    model: str
    block_size: int
    capacity_blocks: int
    # Where its events are, or why there are none.
    events: EventSource | str


@dataclass(frozen=True)
class Engine:
    models: list[str]
    model_source: str
    adapters: list[str]
    context_tokens: int
    # Both by data-parallel rank.
    caches: dict[int, Cache]
    loads: dict[int, Load]
    copies_kv: bool


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"


async def discover(session: aiohttp.ClientSession, url: str) -> Engine:
    """Raises EngineError unless a healthy engine answers at `url`."""
    try:
        await _get(session, url, "/health")
        cards = msgspec.json.decode(await _get(session, url, "/v1/models"), type=_ModelList).data
        publishers = msgspec.json.decode(
            await _get(session, url, "/kv_event_sources", if_absent=b"{}"),
            type=dict[int, _Publisher],
        )
        metrics = (await _get(session, url, "/metrics")).decode()
        configs, loads = _read_metrics(metrics)
        bases = [card for card in cards if card.parent is None]
        if not bases or not bases[0].max_model_len:
            raise ValueError("/v1/models lists no model with a max_model_len")
        if not configs:
            raise ValueError("/metrics has no vllm:cache_config_info; drop --disable-log-stats")
        caches = {
            rank: Cache(
                model=bases[0].id,
                block_size=_block_size(config),
                # vLLM reports the sum over its ranks, and keeps one block of each for itself.
                capacity_blocks=max(1, int(config["num_gpu_blocks"]) // len(configs) - 1),
                events=await _locate_events(url, config, publishers.get(rank)),
            )
            for rank, config in sorted(configs.items())
        }
    except (aiohttp.ClientError, OSError) as error:
        cause = str(error) or "no answer in time"
        raise EngineError(f"Cannot reach the engine at {url}: {cause}") from error
    except (ValueError, KeyError) as error:
        raise EngineError(f"The server at {url} does not answer as vLLM does: {error}") from error
    return Engine(
        models=[card.id for card in bases],
        model_source=bases[0].root or bases[0].id,
        adapters=[card.id for card in cards if card.parent is not None],
        context_tokens=bases[0].max_model_len,
        caches=caches,
        loads=loads,
        copies_kv=_NIXL_METRIC in metrics,
    )


async def _get(
    session: aiohttp.ClientSession, url: str, path: str, if_absent: bytes | None = None
) -> bytes:
    async with session.get(url + path, allow_redirects=False) as reply:
        body = await reply.read()
    if reply.status == 404 and if_absent is not None:
        return if_absent
    if reply.status != 200:
        raise EngineError(f"The engine at {url} answered {path} with {reply.status} {reply.reason}")
    return body


def _read_metrics(page: str) -> tuple[dict[int, dict[str, str]], dict[int, Load]]:
    configs = {}
    loads: dict[int, Load] = defaultdict(lambda: Load(read_at_s=time.monotonic()))
    for family in text_string_to_metric_families("\n".join(_WANTED_METRICS.findall(page))):
        for sample in family.samples:
            rank = int(sample.labels.get("engine") or 0)
            load = loads[rank]
            match sample.name.removeprefix("vllm:"):
                case "cache_config_info":
                    configs[rank] = sample.labels
                case "num_requests_running":
                    load.running = int(sample.value)
                case "num_requests_waiting":
                    load.waiting = int(sample.value)
                case _:
                    load.kv_usage = sample.value
    return configs, dict(loads)


def _block_size(config: dict[str, str]) -> int:
    # Context parallelism makes the blocks that are hashed larger than those configured.
    effective = config.get("effective_attention_block_size", "None")
    return int(config["block_size"] if effective == "None" else effective)


async def _locate_events(
    url: str, config: dict[str, str], publisher: _Publisher | None
) -> EventSource | str:
    if config.get("enable_prefix_caching") == "False":
        return "its prefix caching is off; start vLLM with --enable-prefix-caching"
    if publisher is None or not publisher.enable_kv_cache_events or publisher.publisher != "zmq":
        return f"it lists no KV events at /kv_event_sources; {_HOW_TO_PUBLISH}"
    host = urlsplit(url).hostname or ""
    # The same path on this machine would be some other engine's socket.
    if publisher.endpoint.startswith("ipc://") and not await asyncio.to_thread(_is_local, host):
        return f"it publishes KV events over ipc on another machine; {_HOW_TO_PUBLISH}"
    address = f"tcp://[{host}]" if ":" in host else f"tcp://{host}"
    replay = publisher.replay_endpoint
    return EventSource(
        _ANY_INTERFACE.sub(address, publisher.endpoint),
        _ANY_INTERFACE.sub(address, replay) if replay else None,
    )


def _is_local(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True
