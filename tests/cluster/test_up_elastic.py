"""`warmroute up` with several routers, scaling, a head that dies and a worker that joins."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from anyio.from_thread import start_blocking_portal
from click.testing import CliRunner

from tests.support.builtin import sim_engine
from tests.support.up import ask, assert_stops_cleanly, wait_until, workers
from warmroute.benchmarks.local_fleet import WARMROUTE, local_fleet
from warmroute.cluster import worker_command
from warmroute.cluster.client import get_json

SECRET = "secret-0123456789abcdef"
CONFIG = """
secret: $WARMROUTE_SECRET
autoscale: {queue_s: 0.2, up_after_s: 2, down_after_s: 3}
models:
  - name: m
    engine: sim
    max_workers: 2
    profile: {prefill_token_s: 0.001, batch_tokens: 256}
"""
ENVIRONMENT = os.environ | {"WARMROUTE_SECRET": SECRET}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    config = tmp_path_factory.mktemp("elastic") / "fleet.yaml"
    config.write_text(CONFIG)
    with local_fleet(str(config), "--routers", "2", env=ENVIRONMENT) as fleet:
        yield fleet
        assert_stops_cleanly(fleet, signal.SIGINT)


def router_pids(fleet):
    return {each["pid"] for each in get_json(f"{fleet.url}/status", 60)["routers"]}


def test_a_dead_head_is_started_again(fleet):
    before = wait_until(lambda: len(pids := router_pids(fleet)) == 2 and pids)
    (head,) = (process for process in fleet.processes() if process.name() == "gcs_server")
    head.kill()
    ask(fleet.url, "m", "Is anyone there?")
    fleet.wait_for_output("was started again")
    assert get_json(f"{fleet.url}/admin/launched", 120)["launched"][0]["name"] == "m-0"
    assert router_pids(fleet) == before


def test_a_queue_adds_a_worker_and_calm_takes_it_away(fleet):
    stop, numbers = threading.Event(), count()

    def keep_asking():
        while not stop.is_set():
            ask(fleet.url, "m", f"{next(numbers)} is new." + " word" * 500)

    assert list(workers(fleet)) == ["m-0"]
    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(keep_asking) for _ in range(6)]
        try:
            wait_until(lambda: "m-1" in workers(fleet))
        finally:
            stop.set()
    for client in clients:
        client.result()
    wait_until(lambda: list(workers(fleet)) == ["m-0"])


def worker(*arguments):
    command = [*WARMROUTE, "worker", *arguments]
    return subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)


def test_an_attached_engine_joins_under_a_free_name_and_outlives_its_agent(fleet):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(sim_engine(served_names=["late"])) as url,
    ):
        options = ("--router", fleet.url, "--attach", url)
        refused = worker(*options, "--name", "m-0")
        assert "Another worker is named m-0" in refused.communicate(timeout=120)[1]
        joined = worker(*options, "--name", "guest")
        try:
            wait_until(lambda: "guest" in workers(fleet))
        finally:
            joined.terminate()
        assert "guest has left the fleet" in joined.communicate(timeout=120)[1]
        assert "guest" not in workers(fleet)
        ask(url, "late", "Still there?")


@pytest.mark.parametrize(
    ("arguments", "secret", "message"),
    [
        ((), "", "set WARMROUTE_SECRET"),
        (("--name", "a b"), SECRET, "--name: 'a b' is not"),
        (("--host", "0.0.0.0"), SECRET, "routers cannot dial 0.0.0.0"),
        (("--router", "ftp://127.0.0.1"), SECRET, "is not a URL like"),
    ],
)
def test_a_worker_names_a_mistake(monkeypatch, arguments, secret, message):
    monkeypatch.setenv("WARMROUTE_SECRET", secret)
    given = ["--router", "127.0.0.1:1", "--engine", "sim", *arguments]
    result = CliRunner().invoke(worker_command.worker, given)
    assert result.exit_code == 1 and message in result.output
