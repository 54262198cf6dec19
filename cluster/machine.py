"""What this machine has to run engines with."""

import functools
import importlib.metadata
import importlib.util
import json
import shlex
import sys
from typing import Literal

# The modules that each extra adds to the base install. An engine's extra has the engine's name.
_EXTRA_MODULES = {"vllm": ["vllm"], "torch": ["torch", "transformers"], "nixl": ["nixl"]}


def is_installed(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in _EXTRA_MODULES.get(extra, []))


def install_command(extra: str) -> str:
    """How to add an extra, from the folder, wheel or repository that we came from."""
    recorded = importlib.metadata.distribution("warmroute").read_text("direct_url.json")
    requirement = f"warmroute[{extra}]"
    options = []
    if origin := json.loads(recorded or "{}"):
        vcs = origin.get("vcs_info")
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
        requirement += f" @ {url}"
        if origin.get("dir_info", {}).get("editable"):
            options, requirement = ["-e"], f"{url}[{extra}]"
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *options, requirement])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *options, requirement])


@functools.cache
def gpu_count() -> int:
    # Ray takes a while to import, and only vLLM needs this.
    from warmroute.cluster.ray_internals import visible_gpu_count

    return visible_gpu_count()


def default_engine() -> Literal["vllm", "torch"]:
    return "vllm" if is_installed("vllm") and gpu_count() else "torch"
