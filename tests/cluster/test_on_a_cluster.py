"""A fleet on a Ray cluster of three nodes, in network namespaces with delay. The tests build on
each other, since a cluster is slow to start."""

import os
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import model_folders
from tests.support.namespaces import network
from tests.support.postgresql import run_postgresql
from tests.support.ray_cluster import RayCluster
from tests.support.up import wait_until
from warmroute.benchmarks.local_fleet import WARMROUTE
from warmroute.cluster.client import Refused, get_json

SECRET, ADMIN_KEY, API_KEY = (f"{word}-0123456789abcdef" for word in ("secret", "admin", "api"))
DOCUMENTS = [f"Document {number}:" + " word" * 300 for number in range(4)]


@pytest.fixture(scope="module")
def site():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        run_postgresql() as postgresql,
        network() as net,
    ):
        (model := Path(folder, "model")).mkdir()
        model_folders.model_folder("smollm2", model)
        head, a, b, outside = net.host(), net.host(delay_ms=3), net.host(delay_ms=3), net.host()
        cluster = RayCluster(head, Path(folder), WARMROUTE_SECRET=SECRET)
        cluster.start(head)
        cluster.start(a, big=1)
        cluster.start(b, small=1)
        entry = {"name": "m", "model": str(model), "engine": "sim"}
        args = {
            "routers": 2,
            "secret": "$WARMROUTE_SECRET",
            "admin_key": ADMIN_KEY,
            "store": postgresql.new_database(),
            "tenants": [{"name": "t", "keys": API_KEY}],
            "models": [
                entry | {"group": "big", "resources": {"big": 0.1}, "cache_tokens": 32768},
                entry | {"group": "small", "resources": {"small": 0.1}, "cache_tokens": 16384},
            ],
        }
        cluster.deploy(args)
        urls = [f"http://{host.address}:8080" for host in (a, b)]
        with outside.entered():
            try:
                wait_until(lambda: all(len(workers(url)) == 2 for url in urls), 300)
                yield SimpleNamespace(**locals())
            finally:
                print(cluster.logs())


def status(url):
    with suppress(OSError):
        return get_json(f"{url}/status", 30, ADMIN_KEY)
    return {"models": [], "routers": [], "region": None}


def workers(url):
    served = [
        each for model in status(url)["models"] if model["ready"] for each in model["workers"]
    ]
    return {each["name"]: each for each in served if each["state"] == "up"}


def engines(url):
    return {name: each["url"] for name, each in workers(url).items()}


def ask(urls, text, max_tokens=1):
    """The cached tokens. Like a load balancer, it passes over a node where nothing listens."""
    body = {"model": "m", "prompt": text, "max_tokens": max_tokens, "ignore_eos": True}
    for url in urls:
        try:
            reply = get_json(f"{url}/v1/completions", 120, API_KEY, "POST", body)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        except OSError as error:
            if "Connection refused" not in str(error):
                raise
    raise AssertionError("no router listens")


@contextmanager
def traffic(urls):
    """No request may fail. Gives the list of their cached tokens."""
    for text in DOCUMENTS:
        ask(urls, text)
    stop, hits = threading.Event(), []

    def keep_asking(order):
        for number in count():
            hits.append(ask(order, f"{DOCUMENTS[number % len(DOCUMENTS)]} {number}?", 30))
            if stop.wait(0.2):
                return

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_asking, order) for order in (urls, urls[::-1])]
        try:
            yield hits
        finally:
            stop.set()
    for client in clients:
        client.result()


def test_each_group_runs_on_its_nodes_and_every_router_knows_every_cache(site):
    places = {
        name: (urlsplit(each["url"]).hostname, each["capacity_blocks"])
        for name, each in workers(site.urls[0]).items()
    }
    assert places == {"big-0": (site.a.address, 2048), "small-0": (site.b.address, 1024)}
    wait_until(lambda: sorted(each["leads"] for each in status(site.urls[0])["routers"]) == [0, 1])
    for number in range(4):
        text = f"{number} is asked at both nodes." + " word" * 300
        assert ask(site.urls[:1], text) == 0
        assert ask(site.urls[1:], text) >= 288


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/kv_event_sources", "/health"])
def test_an_engine_answers_no_stranger(site, path):
    with pytest.raises(Refused, match="401"):
        get_json(engines(site.urls[0])["big-0"] + path, 60, API_KEY)


def test_a_worker_outside_ray_joins_serves_and_leaves_drained(site):
    command = [*WARMROUTE, "worker", "--router", site.urls[0], "--name", "outsider", "w.yaml"]
    Path(site.folder, "w.yaml").write_text("models: [{name: m, model: ./model, engine: sim}]")

    def start(secret):
        environment = os.environ | {"WARMROUTE_SECRET": secret}
        return subprocess.Popen(command, cwd=site.folder, env=environment, stderr=subprocess.PIPE)

    assert b"secret is not this fleet's" in start(API_KEY).communicate(timeout=120)[1]
    with traffic(site.urls):
        worker = start(SECRET)
        wait_until(lambda: all("outsider" in workers(url) for url in site.urls))
        numbers = count()

        def is_given_work():
            ask(site.urls[1:], f"{next(numbers)} is new." + " word" * 100)
            return workers(site.urls[0])["outsider"]["resident_blocks"]

        wait_until(is_given_work)
        worker.send_signal(signal.SIGTERM)
        assert b"outsider has left the fleet" in worker.communicate(timeout=120)[1]
    assert worker.returncode == 0
    assert "outsider" not in str(status(site.urls[0])["models"])


def routers(site):
    return {each["pid"] for url in site.urls for each in status(url)["routers"]}


def test_new_routers_leave_the_engines_and_their_caches_alone(site):
    old_engines, old_routers = engines(site.urls[0]), routers(site)
    with traffic(site.urls) as hits:
        site.cluster.deploy(site.args | {"region": "renamed"})
        wait_until(lambda: not any(map(psutil.pid_exists, old_routers)), 300)
    assert {status(url)["region"] for url in site.urls} - {None} == {"renamed"}
    assert engines(site.urls[0]) | engines(site.urls[1]) == old_engines
    assert sum(hit >= 288 for hit in hits) >= 0.9 * len(hits)


def test_changed_workers_are_replaced_one_at_a_time(site):
    fewest = 2

    def are_replaced():
        nonlocal fewest
        now = workers(site.urls[0]) or workers(site.urls[1])
        fewest = min(fewest, len(now))
        return [each["capacity_blocks"] for each in now.values()] == [1536, 1536]

    with traffic(site.urls):
        models = [entry | {"cache_tokens": 24576} for entry in site.args["models"]]
        site.cluster.deploy(site.args | {"models": models})
        wait_until(are_replaced, 400)
    assert fewest >= 1


def test_the_fleet_serves_without_the_head_and_heals_once_it_is_back(site):
    url = next(url for url in site.urls if workers(url))
    before = engines(url)
    with traffic(site.urls):
        site.head.crash()
        with pytest.raises(Refused, match="503"):
            get_json(f"{url}/admin/launched", 120, ADMIN_KEY)
        assert ask(site.urls, DOCUMENTS[0]) >= 288
        site.cluster.start(site.head)

        def head_answers():
            with suppress(OSError):
                return get_json(f"{url}/admin/launched", 120, ADMIN_KEY)

        wait_until(head_answers, 300)
    victim = next(each["pid"] for each in status(url)["routers"] if each["leads"])
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: len(routers(site) - {victim}) == 2, 300)
    wait_until(lambda: engines(site.urls[0]) | engines(site.urls[1]) == before)
