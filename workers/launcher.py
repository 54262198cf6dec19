"""Runs `vllm serve` as a child whose life is tied to this process."""

import asyncio
import codecs
import json
import logging
import os
import re
import signal
import socket
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path

import aiohttp

from warmroute.protos.addresses import host_port
from warmroute.workers.errors import EngineError
from warmroute.workers.guard import KEY_VARIABLE, Guard, key_headers

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_STOP_WAIT_S = 10
_MAX_CAUSE_CHARS = 1500
_RESERVED_OPTIONS = ("--host", "--port", "--uds")
_NIXL = {
    "kv_connector": "NixlConnector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}
_EXCEPTION = re.compile(r"\b(?:\w+Error|\w*Exception): .*|\berror: .*|\bValue error, .*")
# vLLM's warnings quote exceptions that have not happened.
_HARMLESS = re.compile(r"\b(?:INFO|WARNING) \d\d-\d\d ")

# Leaves a watchdog in the command's process group, then becomes the command. The watchdog waits on
# a pipe that only we hold open, which the kernel closes however we die. It is nobody's child, so it
# outlives Ray killing a dead replica's children.
_WATCHDOG = """
exec 3<&0 </dev/null
( (trap '' TERM; read -r _ <&3; kill -s TERM 0; sleep 2; rm -rf "$0"; kill -s KILL 0) >&- 2>&- & )
exec "$@" 3<&-
"""


@dataclass(frozen=True)
class VllmSettings:
    model: str
    """A hub name or a folder."""
    served_names: Sequence[str] = ()
    """The names that clients use; `model` if there are none."""
    tensor_parallel_size: int = 1
    context_tokens: int | None = None
    chat_template: str | None = None
    """The template's text, or None for the model's own."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The hub name or folder of each LoRA adapter, by the name it is served under."""
    kv_transfer: bool = False
    """Whether other engines can copy its blocks, and it theirs, through NIXL."""
    extra_arguments: Sequence[str] = ()
    """Passed last, so they override ours."""
    environment: Mapping[str, str] = field(default_factory=dict)
    host: str = _HOST
    port: int = 0
    """0 picks a free one."""
    api_key: str = field(default="", repr=False)
    """If set, every route needs it."""

    def __post_init__(self) -> None:
        for argument in self.extra_arguments:
            if (option := argument.partition("=")[0]) in _RESERVED_OPTIONS:
                raise ValueError(f"{option} cannot be passed to vLLM: warmroute sets its address")


class VllmProcess:
    """A running `vllm serve`."""

    def __init__(self, url: str, process: asyncio.subprocess.Process) -> None:
        self.url = url
        self.pid = process.pid
        self._process = process
        self._last_lines: deque[str] = deque(maxlen=500)
        self._logging = asyncio.create_task(self._log_output())

    async def wait(self) -> str:
        """Returns once vLLM has exited, with a sentence that says why."""
        # Process.wait() would also wait for vLLM's children, which share its output pipe.
        while self._process.returncode is None:
            await asyncio.sleep(0.1)
        await asyncio.wait([self._logging], timeout=1)
        return f"vLLM exited with status {self._process.returncode}: {self._cause()}"

    def _cause(self) -> str:
        # The first error is the engine core's own; later ones only say that the core failed.
        lines = filterfalse(_HARMLESS.search, self._last_lines)
        errors = [found[0] for line in lines if (found := _EXCEPTION.search(line))]
        return "\n".join(dict.fromkeys(errors) or list(self._last_lines)[-5:])

    async def _log_output(self) -> None:
        assert self._process.stdout is not None
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        unfinished = ""
        while data := await self._process.stdout.read(1 << 16):
            # Progress bars end their lines with a carriage return.
            *lines, unfinished = re.split(r"[\r\n]", unfinished + decoder.decode(data))
            for line in filter(None, lines):
                self._last_lines.append(line[:_MAX_CAUSE_CHARS])
                logger.info("%s", line)

    async def _await_health(self, api_key: str) -> None:
        timeout = aiohttp.ClientTimeout(total=2)
        async with aiohttp.ClientSession(timeout=timeout, headers=key_headers(api_key)) as session:
            while self._process.returncode is None:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"{self.url}/health") as reply:
                        if reply.ok:
                            return
                await asyncio.sleep(0.25)
        raise EngineError(await self.wait())

    async def _stop(self) -> None:
        try:
            with suppress(ProcessLookupError, TimeoutError):
                self._process.terminate()
                await asyncio.wait_for(self.wait(), _STOP_WAIT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        await self._process.wait()


@asynccontextmanager
async def run_vllm(settings: VllmSettings) -> AsyncIterator[VllmProcess]:
    """Starts vLLM and waits until it serves. Raises EngineError, with its cause, if it exits."""
    async with AsyncExitStack() as stack:
        # Events hold prompt tokens, so their sockets live in a folder that only we can enter.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warmroute-"))
        port = _reserve_port(stack, settings.host, settings.port)
        environment = _environment(settings)
        if settings.kv_transfer:
            environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = settings.host
            environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_reserve_port(stack, settings.host, 0))
            if settings.host == _HOST:
                # Otherwise UCX offers the cache on every interface.
                environment.setdefault("UCX_NET_DEVICES", "lo")
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHDOG, folder),
            # -P keeps a user's own `vllm` folder or `random.py` from shadowing the real ones.
            *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve"),
            *_arguments(settings, Path(folder), port),
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        engine = VllmProcess(f"http://{host_port(settings.host, port)}", process)
        stack.push_async_callback(engine._stop)
        await engine._await_health(settings.api_key)
        yield engine


def _reserve_port(stack: AsyncExitStack, host: str, wanted: int) -> int:
    # Bound but not listening: this keeps the port from others, and vLLM can still take it.
    reservation = stack.enter_context(
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    )
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, wanted))
    return int(reservation.getsockname()[1])


def _arguments(settings: VllmSettings, folder: Path, port: int) -> list[str]:
    # vLLM gives each data-parallel rank its own ipc socket only if the name has "inproc" in it.
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"ipc://{folder}/events.inproc",
        "replay_endpoint": f"ipc://{folder}/replay.inproc",
    }
    arguments = [
        settings.model,
        *("--host", settings.host, "--port", str(port)),
        *("--served-model-name", *(settings.served_names or [settings.model])),
        *("--tensor-parallel-size", str(settings.tensor_parallel_size)),
        *("--kv-events-config", json.dumps(events)),
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--enable-scale-out",  # The render routes.
        "--no-enable-log-requests",
        "--disable-uvicorn-access-log",
    ]
    if settings.context_tokens is not None:
        arguments += ["--max-model-len", str(settings.context_tokens)]
    if settings.chat_template is not None:
        template = folder / "chat_template.jinja"
        template.write_text(settings.chat_template, encoding="utf-8")
        arguments += ["--chat-template", str(template)]
    if settings.adapters:
        modules = [json.dumps({"name": n, "path": p}) for n, p in settings.adapters.items()]
        arguments += ["--enable-lora", "--lora-modules", *modules]
    if settings.kv_transfer:
        arguments += ["--kv-transfer-config", json.dumps(_NIXL)]
    if settings.api_key:
        arguments += ["--middleware", f"{Guard.__module__}.{Guard.__name__}"]
    return [*arguments, *settings.extra_arguments]


def _environment(settings: VllmSettings) -> dict[str, str]:
    return {
        # vLLM's default is OpenAI's 4, and Anthropic's and Gemini's clients may send more.
        "VLLM_MAX_STOP_STRINGS": "32",
        **os.environ,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": _HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # At DEBUG, vLLM logs prompts.
        "VLLM_LOGGING_LEVEL": "INFO",
        "PYTHONUNBUFFERED": "1",
        "VLLM_API_KEY": "",
        KEY_VARIABLE: settings.api_key,
        **settings.environment,
    }
