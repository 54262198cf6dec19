"""Run the real `warmroute up` as a child process, for benchmarks and end-to-end tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

# -P keeps the working folder off the import path, as the installed command does.
WARMROUTE = (sys.executable, "-P", "-m", "warmroute.cluster")
_OUTPUT_WAIT_S = 300


@dataclass(frozen=True)
class LocalFleet:
    url: str
    process: subprocess.Popen[bytes]
    output_path: Path

    def output(self) -> str:
        """All that the command has printed so far."""
        return self.output_path.read_text(errors="replace")

    def wait_for_output(self, text: str) -> None:
        deadline_s = time.monotonic() + _OUTPUT_WAIT_S
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline_s
            if text in self.output():
                return
            if over:
                raise RuntimeError(f"`warmroute up` never printed {text!r}:\n{self.output()}")
            time.sleep(0.05)

    def processes(self) -> list[psutil.Process]:
        """The command and all that it started: Ray, the router, the workers and their engines."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def router_process(self) -> psutil.Process:
        """The one process that handles requests."""
        return listener(self.url)


def listener(url: str) -> psutil.Process:
    """The process on this machine that listens at a URL's port."""
    port = int(url.rpartition(":")[2])
    (pid,) = {
        connection.pid
        for connection in psutil.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
        and connection.laddr
        and connection.laddr.port == port
    }
    return psutil.Process(pid)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def local_fleet(
    *arguments: str,
    command: Sequence[str | Path] = WARMROUTE,
    port: int | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    data_home: Path | None = None,
    wait: bool = True,
) -> Iterator[LocalFleet]:
    """Run `warmroute up ARGUMENTS` until the block ends. With `wait`, enter once it is ready.

    Its store and secret go under `data_home` or a temporary folder, never among the user's own.
    """
    port = port or free_port()
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as output,
        tempfile.TemporaryDirectory() as data,
    ):
        process = subprocess.Popen(
            [*command, "up", *arguments, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env={**(env or os.environ), "XDG_DATA_HOME": str(data_home or data)},
        )
        try:
            fleet = LocalFleet(f"http://127.0.0.1:{port}", process, Path(output.name))
            if wait:
                fleet.wait_for_output("Ready at")
            yield fleet
        finally:
            process.terminate()
            process.wait(60)
