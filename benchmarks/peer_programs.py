"""Start the other routers' real programs, on loopback, to measure them beside warmroute."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil

from warmroute.benchmarks.local_fleet import free_port

# Their own environment, so that their dependencies never constrain the project's.
PEERS_ENV = Path(".venv-peers")
# Everything else is left at its default, but for logging: warmroute logs no line per request.
PROGRAMS = {
    "smg": ("launch", "--backend", "vllm", "--disable-tokenizer-autoload", "--log-level", "warn"),
    "vllm-router": ("--log-level", "warning"),
}
_START_S = 120


@dataclass(frozen=True)
class Peer:
    url: str
    process: psutil.Process


@contextmanager
def peer_program(program: str, engine_urls: Sequence[str], *arguments: str) -> Iterator[Peer]:
    """Run one of PROGRAMS over the engines, with more `arguments` such as its `--policy`."""
    executable = PEERS_ENV / "bin" / program
    if not executable.exists():
        raise FileNotFoundError(f"{executable} is missing. `make .venv-peers/.peers` installs it.")
    port = free_port()
    command = [
        *(str(executable), *PROGRAMS[program], *arguments),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        *("--worker-urls", *engine_urls),
    ]
    with tempfile.NamedTemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        try:
            url = f"http://127.0.0.1:{port}"
            if not becomes_ready(f"{url}/readiness", process):
                raise RuntimeError(f"{program} did not start:\n{Path(output.name).read_text()}")
            yield Peer(url, psutil.Process(process.pid))
        finally:
            process.kill()  # Asked politely, they would drain for a while with nothing to drain.
            process.wait()


def becomes_ready(url: str, process: subprocess.Popen[bytes]) -> bool:
    """Whether `url` answers 200 before the process ends or the time is up."""
    deadline_s = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline_s:
        with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
            return True
        time.sleep(0.1)
    return False
