"""The least that vLLM asks of a platform before it will start a worker."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


def _nothing(*_arguments):
    return None


class Weightless(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    import_kernels = staticmethod(_nothing)
    manual_seed_all = staticmethod(_nothing)
    update_block_size_for_backend = staticmethod(_nothing)
    inference_mode = staticmethod(torch.no_grad)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.SleepingWorker"
        # The worker answers each step before the next is scheduled.
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_device_name(cls, device_id=0):
        return "no device"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 8 * 2**30
