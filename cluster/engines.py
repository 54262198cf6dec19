"""Runs a worker: the engine that a model's configuration asks for, and its agents."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from ipaddress import ip_address

from warmroute.cluster.config_fields import revealed
from warmroute.cluster.config_models import ModelConfig
from warmroute.cluster.member import Member
from warmroute.cluster.sealed import Sealed
from warmroute.protos.trust import Trust
from warmroute.workers.agent import Agent, run_agents
from warmroute.workers.launcher import VllmSettings, run_vllm

logger = logging.getLogger(__name__)

_DEFAULT_BLOCK_SIZE = 16

# Waits for an engine to end, and says why it did.
Ended = Callable[[], Awaitable[str]]


@dataclass(frozen=True)
class Plan(Sealed):
    name: str
    # With at most one URL in `attach`.
    entry: ModelConfig
    trust: Trust
    cpu_threads: int
    # The engine's, with the agents' after it. 0 picks free ones.
    port: int = 0


@dataclass(frozen=True)
class Worker:
    name: str
    agents: list[Agent]
    ended: Ended

    def members(self, version: str = "") -> list[Member]:
        return [Member("agent", a.address, self.name, a.info.url, version) for a in self.agents]

    async def released(self) -> None:
        for agent in self.agents:
            await agent.released()


@asynccontextmanager
async def run_worker(plan: Plan, host: str) -> AsyncIterator[Worker]:
    """It listens on `host`. Raises EngineError if the engine does not start or answer."""
    entry = plan.entry
    ended: Ended = asyncio.Future
    async with AsyncExitStack() as stack:
        if entry.attach:
            (url,), key = entry.attach, revealed(entry.api_key) or ""
        else:
            # Only routers learn it, from the agents.
            key = "" if ip_address(host).is_loopback else secrets.token_hex(24)
            url, ended = await stack.enter_async_context(_launch(plan, host, key))
        agents = await stack.enter_async_context(
            run_agents(plan.name, url, host, plan.trust, key, plan.port and plan.port + 1)
        )
        for reason in {agent.blind_reason for agent in agents} - {None}:
            logger.warning("routed by the ring alone: %s", reason)
        yield Worker(plan.name, agents, ended)


def vllm_settings(entry: ModelConfig) -> VllmSettings:
    arguments = []
    if entry.block_size or entry.cache_tokens:
        block_size = entry.block_size or _DEFAULT_BLOCK_SIZE
        arguments += ["--block-size", str(block_size)]
        if entry.cache_tokens:
            # vLLM keeps one block for itself.
            arguments += ["--num-gpu-blocks-override", str(entry.cache_tokens // block_size + 1)]
    return VllmSettings(
        model=entry.model,
        served_names=[entry.name],
        tensor_parallel_size=entry.tensor_parallel,
        context_tokens=entry.context_tokens,
        chat_template=entry.chat_template,
        adapters=entry.adapters,
        kv_transfer=entry.kv_transfer,
        extra_arguments=[*arguments, *entry.vllm_args],
    )


@asynccontextmanager
async def _launch(plan: Plan, host: str, key: str) -> AsyncIterator[tuple[str, Ended]]:
    entry = plan.entry
    if entry.engine == "vllm":
        placed = replace(vllm_settings(entry), host=host, port=plan.port, api_key=key)
        async with run_vllm(placed) as process:
            yield process.url, process.wait
        return

    # Imported here so that a vLLM worker does not pay for them.
    from warmroute.router.prompt import Tokenizer
    from warmroute.workers.engine.server import BuiltinSettings, run_builtin

    assert entry.engine is not None
    # Ray has set this to 1, and torch reads it on import.
    os.environ["OMP_NUM_THREADS"] = str(max(1, plan.cpu_threads))
    settings = BuiltinSettings(
        executor=entry.engine,
        model=entry.model,
        served_names=[entry.name],
        profile=entry.profile if entry.engine == "sim" else None,
        block_size=entry.block_size or _DEFAULT_BLOCK_SIZE,
        cache_tokens=entry.cache_tokens,
        context_tokens=entry.context_tokens,
        host=host,
        port=plan.port,
        api_key=key,
    )
    tokenizer = Tokenizer.load(entry.model, entry.chat_template)
    async with run_builtin(settings, tokenizer) as url:
        yield url, asyncio.Future
