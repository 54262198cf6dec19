"""Makes sure that `warmroute up` leaves no process and no file behind, however it ends.

The command itself only waits. Ray and everything else run under a driver in a session of its own.
The driver clears up when the command's end of a pipe closes, which the kernel sees to even after
SIGKILL, and the command clears up if it is the driver that dies.
"""

import ctypes
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_TERMINATE_WAIT_S = 3
# Ray's sockets lie 83 bytes below the temporary root, and a socket's path holds 103.
_MAX_TEMPORARY_ROOT_BYTES = 20

_clearing = threading.Lock()


def supervise(module: str, argument: Any, environment: Mapping[str, str]) -> int:
    """Runs `module` as the driver until it fails or we are told to stop; returns an exit status."""
    _adopt_orphans()
    stop = threading.Event()
    for number in _STOP_SIGNALS:
        # `nohup` must keep working.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: stop.set())
    fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMPORARY_ROOT_BYTES
    folder = Path(tempfile.mkdtemp(prefix="warmroute-", dir=None if fits else "/tmp"))
    try:
        # Ray puts the driver's working folder on its workers' import path, so ours is empty.
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(folder)],
            stdin=subprocess.PIPE,
            cwd=folder,
            env={**environment, "TMPDIR": str(folder)},
            start_new_session=True,
        )
        assert driver.stdin is not None
        with suppress(BrokenPipeError), driver.stdin as pipe:
            pickle.dump(argument, pipe)
            pipe.flush()
            while driver.poll() is None and not stop.wait(0.1):
                pass
        with suppress(subprocess.TimeoutExpired):
            driver.wait(3 * _TERMINATE_WAIT_S)
    finally:
        _clear_up(folder)
    if stop.is_set():
        return 0
    if driver.returncode < 0:
        print(f"Error: the Ray driver was killed by signal {-driver.returncode}", file=sys.stderr)
    return 1


def join_supervisor() -> tuple[Any, Path]:
    """The driver's first call. Returns `supervise`'s argument and the temporary folder."""
    _adopt_orphans()
    folder = Path(sys.argv[1])
    try:
        argument = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        leave(folder)

    def leave_with_supervisor() -> None:
        os.read(sys.stdin.fileno(), 1)
        leave(folder)

    threading.Thread(target=leave_with_supervisor, daemon=True).start()
    return argument, folder


def leave(folder: Path, report: Callable[[], None] = lambda: None) -> NoReturn:
    """Ends the driver and all that it started. Only the first caller's `report` is made, since
    later ones have merely seen Ray go away."""
    with _clearing:
        with suppress(OSError):
            report()
        # Ray would report each of its processes as lost.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        _clear_up(folder)
        os._exit(0)


def _adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, and so can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _clear_up(folder: Path) -> None:
    # SIGTERM lets vLLM, in a session of its own, free its shared memory. Ray would only spend
    # seconds draining. Later rounds catch what was started meanwhile.
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGKILL):
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                in_our_session = os.getsid(process.pid) == os.getsid(0)
                process.send_signal(signal.SIGKILL if in_our_session else number)
        psutil.wait_procs(processes, _TERMINATE_WAIT_S)
    shutil.rmtree(folder, ignore_errors=True)
