"""`warmroute up` with several routers, a model that scales by itself, and a head that dies."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.up import ask, assert_stops_cleanly, wait_until, workers
from warmroute.benchmarks.local_fleet import local_fleet
from warmroute.cluster.client import get_json

CONFIG = """
autoscale: {queue_s: 0.2, up_after_s: 2, down_after_s: 3}
models:
  - name: m
    engine: sim
    max_workers: 2
    profile: {prefill_token_s: 0.001, batch_tokens: 256}
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    config = tmp_path_factory.mktemp("elastic") / "fleet.yaml"
    config.write_text(CONFIG)
    with local_fleet(str(config), "--routers", "2") as fleet:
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
