"""On PYTHONPATH, this stands in for NVIDIA's driver, so that Ray counts eight GPUs."""

import sys
from types import SimpleNamespace

sys.modules["ray._private.thirdparty.pynvml"] = SimpleNamespace(
    nvmlInit=lambda: None,
    nvmlShutdown=lambda: None,
    nvmlDeviceGetCount=lambda: 8,
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetName=lambda handle: "NVIDIA H100",
)
