"""What a user sees of a fleet that `warmroute up` runs."""

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from openai import OpenAI

from warmroute.cluster.client import get_json


def wait_until(condition, wait_s=120):
    deadline_s = time.monotonic() + wait_s
    while not (met := condition()):
        assert time.monotonic() < deadline_s, "the condition was never met"
        time.sleep(0.1)
    return met


def printed_curl(output):
    return next(line for line in output.splitlines() if line.startswith("curl "))


def run_printed_curl(fleet):
    return json.loads(subprocess.check_output(printed_curl(fleet.output()), shell=True))


def log_folder(output):
    return Path(re.search(r"Logs are in (.*)\.\n", output)[1])


def workers(fleet):
    """The status of the workers that can serve, by name; none while the router is down."""
    with suppress(OSError):
        models = get_json(f"{fleet.url}/status", timeout_s=30)["models"]
        served = [worker for model in models if model["ready"] for worker in model["workers"]]
        return {worker["name"]: worker for worker in served if worker["usable"]}
    return {}


def ask(url, model, text, **options):
    """The reply's headers, and the tokens that it says were cached."""
    with OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        raw = client.chat.completions.with_raw_response.create(
            model=model, messages=[{"role": "user", "content": text}], **{"max_tokens": 1} | options
        )
        return raw.headers, raw.parse().usage.prompt_tokens_details.cached_tokens


def assert_listen_on_loopback(processes):
    connections = [c for process in processes for c in process.net_connections("inet")]
    listening = [c for c in connections if c.laddr and not c.raddr]
    addresses = {c.laddr.ip.removeprefix("::ffff:") for c in listening}
    assert addresses - {"::1"} == {"127.0.0.1"}, listening


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def assert_stops_cleanly(fleet, signal_number):
    processes, output = fleet.processes(), fleet.output()
    fleet.process.send_signal(signal_number)
    assert fleet.process.wait(120) == 0
    assert not survivors(processes)
    assert not log_folder(output).parent.exists()
    assert "Traceback" not in fleet.output()
