"""Drains, restarts and scaling under the real commands, while requests keep coming."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

from tests.support import model_folders
from tests.support.up import ask, assert_stops_cleanly, wait_until, workers
from warmroute.benchmarks.local_fleet import WARMROUTE, local_fleet

CONFIG = """
min_lease_tokens: 64
models:
  - name: m
    model: ./model
    engine: sim
    workers: 2
    cache_tokens: 32768
"""
DOCUMENTS = [f"Document {number}:" + " word" * 300 for number in range(6)]
SLOW = {"max_tokens": 900, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaling") / "model"
    folder.mkdir()
    model_folders.model_folder("smollm2", folder)
    return folder


@pytest.fixture(scope="module")
def fleet(model_folder):
    config = model_folder.with_name("fleet.yaml")
    config.write_text(CONFIG)
    with local_fleet(str(config)) as fleet:
        yield fleet
        assert_stops_cleanly(fleet, signal.SIGINT)


def warmroute(fleet, *arguments, status=0):
    port = fleet.url.rpartition(":")[2]
    command = [*WARMROUTE, *map(str, arguments), "--port", port]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == status, done.stdout + done.stderr + fleet.output()
    return done.stdout + done.stderr


@contextmanager
def traffic(fleet):
    """Asks about each document in turn, beside a long generation. Every ask must hit."""
    for text in DOCUMENTS:
        ask(fleet.url, "m", text)
    stop = threading.Event()

    def keep_asking():
        for number in count():
            text = DOCUMENTS[number % len(DOCUMENTS)]
            assert ask(fleet.url, "m", f"{text} Question {number}?")[1] >= 300
            if stop.wait(0.2):
                return

    def keep_generating():
        while not stop.is_set():
            ask(fleet.url, "m", "Take your time.", **SLOW)

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(work) for work in (keep_asking, keep_generating, keep_generating)]
        try:
            yield
        finally:
            stop.set()
    for client in clients:
        client.result()
    # Nor was any request saved only by a retry.
    metrics = subprocess.check_output(["curl", "-sS", f"{fleet.url}/metrics"], text=True)
    failures = [
        row for row in metrics.splitlines() if row.startswith("warmroute_worker_failures_t")
    ]
    assert failures and all(row.endswith(" 0.0") for row in failures)


def test_prewarm_says_what_was_leased_and_leases_can_be_listed_and_ended(fleet, tmp_path):
    rules = {"messages": [{"role": "system", "content": "Rule. " * 100}]}
    rows = [rules, {"prompt": "Too short"}, {"model": "other", "input": "x"}, {"text": "x"}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n\n".join(map(json.dumps, rows)))
    said = warmroute(fleet, "prewarm", path, "--lifetime", "2h", status=1).splitlines()
    assert said[0].startswith(f"{path}:1: leased 208 of ")
    assert said[1].startswith(f"{path}:3: computed 2 tokens") and "min_lease_tokens" in said[1]
    assert said[2].startswith(f"{path}:5: The model `other` does not exist")
    assert said[3].startswith(f"{path}:7: it has none of")
    assert said[4] == "Error: only 1 of 4 leased"

    (lease,) = json.loads(warmroute(fleet, "leases", "--json"))
    assert (lease["tokens"], lease["lifetime_s"], lease["cached"]) == (208, 7200, True)
    assert "2:00:00" in warmroute(fleet, "leases")
    assert workers(fleet)[lease["worker"]]["leased_blocks"] == 13
    warmroute(fleet, "leases", "--end", lease["id"])
    assert warmroute(fleet, "leases") == "No leases\n"
    assert "There is no lease" in warmroute(fleet, "leases", "--end", lease["id"], status=1)


def test_a_drain_waits_and_can_be_undone_and_spares_the_last_worker(fleet):
    with traffic(fleet):
        assert warmroute(fleet, "drain", "m-0").endswith("m-0: drained\n")
        assert "drained" in warmroute(fleet, "status")
        assert "No other worker" in warmroute(fleet, "drain", "m-1", status=1)
        assert "No other worker" in warmroute(fleet, "restart", "m-1", status=1)
        assert "No other worker" in warmroute(fleet, "scale", 1, status=1)
        assert warmroute(fleet, "resume", "m-0") == "m-0: up\n"


def test_a_rolling_restart_replaces_every_worker_and_nothing_else(fleet):
    before, router = workers(fleet), fleet.router_process()
    with traffic(fleet):
        said = warmroute(fleet, "restart")
    assert said.rindex("m-0: up") < said.index("Restarting m-1")
    after = workers(fleet)
    assert after.keys() == before.keys()
    assert all(after[name]["url"] != before[name]["url"] for name in before)
    assert fleet.router_process() == router


def test_a_restart_stops_at_a_worker_that_does_not_start_and_can_be_repeated(fleet, model_folder):
    kept = workers(fleet)["m-1"]["url"]
    with traffic(fleet):
        away = model_folder.rename(model_folder.with_name("away"))
        said = warmroute(fleet, "restart", status=1)
        away.rename(model_folder)
        assert said.splitlines()[-1].startswith("Error: m-0 did not start: ")
        assert warmroute(fleet, "restart", "m-0").endswith("m-0: up\n")
    assert workers(fleet)["m-1"]["url"] == kept


def test_scaling_keeps_the_other_workers_and_outlasts_the_router(fleet):
    kept = workers(fleet)["m-0"]["url"]
    with traffic(fleet):
        assert warmroute(fleet, "scale", 3).endswith("m-2: up\n")
    fleet.router_process().kill()
    wait_until(lambda: len(workers(fleet)) == 3)
    with traffic(fleet):
        assert "Stopping m-1, m-2" in warmroute(fleet, "scale", 1)
    assert {name: worker["url"] for name, worker in workers(fleet).items()} == {"m-0": kept}
    assert "m-1" not in warmroute(fleet, "status")
    assert "launched models: m" in warmroute(fleet, "scale", 2, "--model", "x", status=1)
