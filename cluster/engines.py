"""Starts the engine that a model's configuration asks for."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from warmroute.cluster.config_models import ModelConfig
from warmroute.workers.launcher import VllmSettings, run_vllm

_DEFAULT_BLOCK_SIZE = 16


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
async def launch(
    entry: ModelConfig, cpu_threads: int
) -> AsyncIterator[tuple[str, Callable[[], Awaitable[str]]]]:
    """Gives the engine's URL, and a function that waits for it to end and says why it did."""
    if entry.engine == "vllm":
        async with run_vllm(vllm_settings(entry)) as process:
            yield process.url, process.wait
        return

    # Imported here so that a vLLM worker does not pay for them.
    from warmroute.router.prompt import Tokenizer
    from warmroute.workers.engine.server import BuiltinSettings, run_builtin

    assert entry.engine is not None
    # Ray has set this to 1, and torch reads it on import.
    os.environ["OMP_NUM_THREADS"] = str(cpu_threads)
    settings = BuiltinSettings(
        executor=entry.engine,
        model=entry.model,
        served_names=[entry.name],
        profile=entry.profile if entry.engine == "sim" else None,
        block_size=entry.block_size or _DEFAULT_BLOCK_SIZE,
        cache_tokens=entry.cache_tokens,
        context_tokens=entry.context_tokens,
    )
    tokenizer = Tokenizer.load(entry.model, entry.chat_template)
    async with run_builtin(settings, tokenizer) as url:
        yield url, asyncio.Future
