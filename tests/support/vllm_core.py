"""Steps vLLM's own scheduler and cache manager through scripted requests, in another process."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from typing import NamedTuple

from weightless_vllm import SETTINGS_VARIABLE

from warmroute.protos import digest


class Arrival(NamedTuple):
    name: str
    prompt: list[int]
    max_tokens: int


class Turn(NamedTuple):
    """What happens before one step."""

    arrivals: list[Arrival]
    aborts: list[str]


class State(NamedTuple):
    """An engine after one step."""

    # In the order of admission, each with its computed tokens.
    running: list[tuple[str, int]]
    waiting: list[str]
    # The token that each request gained.
    sampled: dict[str, int]
    # Of the requests that gained their first.
    cached_tokens: dict[str, int]
    free_blocks: int
    # Sorted, with one entry for each copy.
    digests: list[int]


def run_on_vllm(model, cases):
    """For each (profile, block size, scripts), the states that each script leads through."""
    # vLLM picks its platform, and much else, once for the whole process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return [process.submit(_run_case, model, *case).result() for case in cases]


def _run_case(model, profile, block_size, scripts):
    instant = replace(profile, step_s=0, decode_context_s=0, prefill_token_s=0, attention_s=0)
    os.environ |= {
        SETTINGS_VARIABLE: json.dumps({"profile": asdict(instant), "window_tokens": None}),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    config = EngineArgs(
        model=model,
        block_size=block_size,
        num_gpu_blocks_override=profile.cache_tokens // block_size + 1,
        max_model_len=profile.context_tokens,
        max_num_batched_tokens=profile.batch_tokens,
        max_num_seqs=profile.batch_sequences,
        enable_prefix_caching=True,
        enforce_eager=True,
    ).create_engine_config()
    core = EngineCore(config, Executor.get_class(config), collect_stats=False)
    return [list(_run_script(core, block_size, script)) for script in scripts]


def _run_script(core, block_size, script):
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.kv_cache_utils import get_block_hash
    from vllm.v1.request import Request

    scheduler = core.scheduler
    pool = scheduler.kv_cache_manager.block_pool
    assert scheduler.reset_prefix_cache()
    digests, turns = {}, list(reversed(script))
    while turns or scheduler.has_unfinished_requests():
        arrivals, aborts = turns.pop() if turns else ([], [])
        for name, prompt, max_tokens in arrivals:
            sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
            hasher = core.request_block_hasher
            core.add_request(Request(name, list(prompt), sampling, None, block_hasher=hasher))
        core.abort_requests(aborts)
        for request in scheduler.requests.values():
            ours = digest.chain(0, list(request.all_token_ids), block_size)
            digests.update(zip(request.block_hashes, ours, strict=True))
        outputs = [o for batch in core.step()[0].values() for o in batch.outputs if o.new_token_ids]
        yield State(
            running=[(r.request_id, r.num_computed_tokens) for r in scheduler.running],
            waiting=[request.request_id for request in scheduler.waiting],
            sampled={output.request_id: output.new_token_ids[0] for output in outputs},
            cached_tokens={
                output.request_id: output.prefill_stats.num_cached_tokens
                for output in outputs
                if output.prefill_stats
            },
            free_blocks=pool.get_num_free_blocks(),
            digests=sorted(
                digests[get_block_hash(block.block_hash)]
                for block in pool.blocks
                if block.block_hash
            ),
        )
