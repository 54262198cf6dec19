"""Engines of the official vLLM wheel, run through our launcher with no GPU and no weights."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import distribution

from anyio.from_thread import start_blocking_portal
from weightless_vllm import SETTINGS_VARIABLE

from tests.support.builtin import MODEL, QUICK
from warmroute.workers.launcher import VllmSettings, run_vllm

TOOL_ARGUMENTS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


def trl_template(name):
    """The text of one of the chat templates that the `trl` package carries."""
    path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text(encoding="utf-8")


@dataclass(frozen=True)
class WeightlessEngine:
    url: str
    pid: int
    model: str
    chat_template: str | None
    block_size: int
    capacity_blocks: int
    context_tokens: int

    def post(self, path, body=None):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.read()

    def reset_cache(self):
        """Empties the cache, once running requests let go of it. Its event waits for a step."""
        deadline_s = time.monotonic() + 60
        while not json.loads(self.post("/reset_prefix_cache"))["success"]:
            assert time.monotonic() < deadline_s, "requests still hold the engine's cache"
            time.sleep(0.05)


def weightless_settings(
    *,
    capacity_blocks=256,
    block_size=16,
    context_tokens=4096,
    profile=QUICK,
    window_tokens=None,
    extra_arguments=(),
    environment=None,
    **settings,
):
    """Launcher settings for a weightless engine; `settings` are further fields of VllmSettings.

    `profile` gives the step times and batch limits. `window_tokens` adds a sliding-window group.
    """
    stand_in = {"profile": asdict(profile), "window_tokens": window_tokens}
    return VllmSettings(
        model=MODEL,
        context_tokens=context_tokens,
        extra_arguments=(
            # vLLM keeps one block for itself.
            *("--num-gpu-blocks-override", str(capacity_blocks + 1)),
            *("--block-size", str(block_size)),
            *("--max-num-batched-tokens", str(profile.batch_tokens)),
            *("--max-num-seqs", str(min(profile.batch_sequences, profile.batch_tokens))),
            "--enforce-eager",
            *extra_arguments,
        ),
        environment={
            SETTINGS_VARIABLE: json.dumps(stand_in),
            "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            **(environment or {}),
        },
        **settings,
    )


@contextmanager
def weightless_vllm(*, capacity_blocks=256, block_size=16, **options):
    """A running WeightlessEngine. Takes the options of `weightless_settings`."""
    settings = weightless_settings(
        capacity_blocks=capacity_blocks, block_size=block_size, **options
    )
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(run_vllm(settings)) as process,
    ):
        yield WeightlessEngine(
            url=process.url,
            pid=process.pid,
            model=(settings.served_names or [MODEL])[0],
            chat_template=settings.chat_template,
            block_size=block_size,
            capacity_blocks=capacity_blocks,
            context_tokens=settings.context_tokens,
        )


@contextmanager
def weightless_fleet(count, **options):
    """A list of `count` equal engines, started side by side."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(count) as threads:
            engines = list(
                threads.map(stack.enter_context, [weightless_vllm(**options) for _ in range(count)])
            )
        yield engines
