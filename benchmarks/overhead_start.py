"""How long the command keeps its user waiting."""

import statistics
import subprocess
import time

from warmroute.benchmarks.local_fleet import WARMROUTE, local_fleet


def help_s() -> float:
    times_s = []
    for _ in range(5):
        started_s = time.perf_counter()
        subprocess.run([*WARMROUTE, "--help"], stdout=subprocess.DEVNULL, check=True)
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s)


def up_s() -> float:
    started_s = time.perf_counter()
    with local_fleet("--engine", "sim"):
        return time.perf_counter() - started_s
