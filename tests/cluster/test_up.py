"""One fleet under the real command: launched and attached engines, of several models."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.builtin import sim_engine
from tests.support.up import (
    ask,
    assert_listen_on_loopback,
    assert_stops_cleanly,
    run_printed_curl,
    wait_until,
    workers,
)
from warmroute.benchmarks.local_fleet import WARMROUTE, listener, local_fleet
from warmroute.workers.engine import server

CONFIG = """
region: west
models:
  - name: alpha
    engine: sim
    workers: 2
    cache_tokens: 8192
  - attach: [{warm}, {cold}/v1]
  - attach: {silent}
    api_key: its-own
"""
OLD_TEXT = "Asked before the router started. " * 40


def without_events(*arguments, routes=server._status_routes):
    return [route for route in routes(*arguments) if route.path != "/kv_event_sources"]


@pytest.fixture(scope="module")
def running():
    """The URLs of engines that were there first."""
    with start_blocking_portal() as portal, ExitStack() as stack:

        def start(name, **settings):
            engine = sim_engine(served_names=[name], block_size=32, **settings)
            return stack.enter_context(portal.wrap_async_context_manager(engine))

        urls = {"warm": start("beta"), "cold": start("beta")}
        with mock.patch.object(server, "_status_routes", without_events):
            urls["silent"] = start("gamma", api_key="its-own")
        ask(urls["warm"], "beta", OLD_TEXT)
        yield urls


@pytest.fixture(scope="module")
def fleet(running, tmp_path_factory):
    config = tmp_path_factory.mktemp("up") / "fleet.yaml"
    config.write_text(CONFIG.format(**running))
    with local_fleet(str(config)) as fleet:
        yield fleet
        assert_stops_cleanly(fleet, signal.SIGINT)


def warmroute(*arguments):
    return subprocess.run([*WARMROUTE, *arguments], capture_output=True, text=True, timeout=120)


def port_of(fleet):
    return fleet.url.rpartition(":")[2]


def test_the_printed_curl_line_gets_an_answer(fleet):
    assert "simulated" in run_printed_curl(fleet)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("model", ["alpha", "beta"])
def test_a_second_ask_goes_to_the_worker_that_holds_its_prefix(fleet, model):
    def resident():
        return sum(worker["resident_blocks"] for worker in workers(fleet).values())

    text, before = "A long prefix. " * 100, resident()
    first, cold = ask(fleet.url, model, text)
    wait_until(lambda: resident() > before + 10)
    second, warm = ask(fleet.url, model, text + "And more.")
    assert cold <= 32 and warm > 380
    assert second["x-warmroute-worker"] == first["x-warmroute-worker"]
    assert second["x-warmroute-predicted-cached-tokens"] == str(warm)
    assert second["x-warmroute-region"] == "west"


def test_what_an_attached_engine_held_before_is_known(fleet, running):
    headers, cached = ask(fleet.url, "beta", OLD_TEXT)
    assert running["warm"] == f"http://{headers['x-warmroute-worker']}"
    assert int(headers["x-warmroute-predicted-cached-tokens"]) == cached > 200


def test_an_engine_with_no_events_is_reported_at_the_start_and_serves(fleet, running):
    start = fleet.output().partition("Ready at")[0]
    assert start.count("routed by the ring alone") == 1
    assert f"{running['silent'].removeprefix('http://')}: routed by the ring alone" in start
    assert "--kv-events-config" in start
    assert [ask(fleet.url, "gamma", OLD_TEXT)[1] > 0 for _ in range(2)] == [False, True]


def test_status_shows_every_model_and_worker(fleet):
    table = warmroute("status", "--port", port_of(fleet)).stdout
    assert f"Region west at {fleet.url}: ready" in table
    assert all(word in table for word in ("alpha-0", "alpha-1", "of 8,192", "beta", "blind"))
    status = json.loads(warmroute("status", "--port", port_of(fleet), "--json").stdout)
    sizes = {m["name"]: [w["block_size"] for w in m["workers"]] for m in status["models"]}
    assert sizes == {"alpha": [16, 16], "beta": [32, 32], "gamma": [32]}


def test_a_second_fleet_is_told_that_the_port_is_in_use(fleet):
    second = warmroute("up", "--engine", "sim", "--port", port_of(fleet))
    assert second.returncode == 1
    assert second.stderr == f"Error: port {port_of(fleet)} is in use; choose another with --port\n"


def test_attaching_to_the_wrong_model_names_the_right_one(running):
    with local_fleet("--attach", running["cold"], "--model", "other", wait=False) as refused:
        assert refused.process.wait(120) == 1
        assert refused.output() == f"Error: {running['cold']} serves beta, not other\n"


def test_the_router_runs_at_the_commands_own_priority(fleet):
    assert fleet.router_process().nice() == fleet.processes()[0].nice()


def test_everything_listens_on_loopback(fleet):
    assert_listen_on_loopback(fleet.processes())


def test_a_killed_workers_request_is_retried_and_the_worker_comes_back(fleet):
    with ThreadPoolExecutor(1) as thread:
        slow = {"max_tokens": 500, "extra_body": {"ignore_eos": True}}
        asking = thread.submit(ask, fleet.url, "alpha", "Take your time.", **slow)
        (busy,) = wait_until(lambda: [w for w in workers(fleet).values() if w["in_flight"]])
        listener(busy["url"]).kill()
        assert {asking.result()[0]["x-warmroute-worker"], busy["name"]} == {"alpha-0", "alpha-1"}
    wait_until(lambda: workers(fleet).get(busy["name"], busy)["url"] != busy["url"])


def test_a_killed_router_comes_back_at_its_port_and_knows_the_caches(fleet):
    text = "Asked of the first router. " * 60
    first, _ = ask(fleet.url, "alpha", text)
    everyone, router = workers(fleet).keys(), fleet.router_process()
    router.kill()
    wait_until(lambda: workers(fleet).keys() == everyone)
    second, cached = ask(fleet.url, "alpha", text)
    assert fleet.router_process() != router
    assert second["x-warmroute-worker"] == first["x-warmroute-worker"]
    assert int(second["x-warmroute-predicted-cached-tokens"]) == cached > 300
