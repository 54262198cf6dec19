"""A vLLM worker with no model: it takes a step's time and answers with filler tokens."""

import json
import os
import time

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from warmroute.workers.engine.profile import Profile
from weightless_vllm import SETTINGS_VARIABLE

# Ordinary text in any vocabulary, well clear of the special tokens at either end.
FILLER = range(2000, 2500)


class SleepingWorker(WorkerBase):
    def init_device(self):
        settings = json.loads(os.environ[SETTINGS_VARIABLE])
        self.profile_terms = Profile(**settings["profile"])
        self.window_tokens = settings["window_tokens"]
        self.lengths = {}  # Prompt plus output so far, by request.
        self.adapter_ids = set()

    def execute_model(self, scheduler_output):
        started_s = time.monotonic()
        for request_id in scheduler_output.finished_req_ids:
            self.lengths.pop(request_id, None)
        running = scheduler_output.scheduled_cached_reqs
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        # A preempted request comes back as a new one, with its output added to its prefill.
        for request in scheduler_output.scheduled_new_reqs:
            starts[request.req_id] = request.num_computed_tokens
            self.lengths[request.req_id] = len(request.prefill_token_ids)

        profile = self.profile_terms
        step_s = profile.step_s if starts else 0.0
        sampled = []
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            start, length = starts[request_id], self.lengths[request_id]
            if count == 1 and start + 1 == length:
                step_s += profile.decode_context_s * start
            else:
                step_s += profile.chunk_s(start, start + count)
            if start + count < length:
                sampled.append([])
            else:
                sampled.append([FILLER[length % len(FILLER)]])
                self.lengths[request_id] += 1
        time.sleep(max(0.0, started_s + step_s - time.monotonic()))
        output = ModelRunnerOutput(
            req_ids=list(scheduler_output.num_scheduled_tokens), sampled_token_ids=sampled
        )
        # With NIXL's connector there are no bytes to move, so each transfer is over at once.
        if transfers := scheduler_output.kv_connector_metadata:
            output.kv_connector_output = KVConnectorOutput(
                finished_sending=set(transfers.reqs_to_send),
                finished_recving={
                    request_id
                    for request_id, transfer in transfers.reqs_to_recv.items()
                    if any(transfer.local_block_ids)
                },
            )
        return output

    def get_kv_cache_layer_configs(self):
        block_size = self.cache_config.block_size
        spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.half)
        layers = {"layers.0.full": FullAttentionManager.layer_config(spec)}
        if self.window_tokens:
            layers["layers.1.window"] = SlidingWindowManager.layer_config(
                spec, sliding_window=self.window_tokens
            )
        return layers

    def determine_available_memory(self):
        return 2**30  # Never allocated; the number of blocks is always overridden.

    def add_lora(self, lora_request):
        self.adapter_ids.add(lora_request.lora_int_id)
        return True

    def remove_lora(self, lora_id):
        self.adapter_ids.discard(lora_id)
        return True

    def list_loras(self):
        return self.adapter_ids

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def _skip(self, *_arguments, **_options):
        return None

    load_model = initialize_from_config = reset_encoder_cache = _skip
    get_kv_connector_handshake_metadata = take_draft_token_ids = _skip
