"""Three regions, each a Ray cluster in a network namespace, 70 to 150 ms apart.

With `-s`, this prints what it sees.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.builtin import MODEL, tokenizer
from tests.support.namespaces import network
from tests.support.up import wait_until
from warmroute.benchmarks.local_fleet import WARMROUTE, local_fleet
from warmroute.cluster.region_demo import write_configurations

DELAYS_MS = {"us": 7.5, "eu": 27.5, "asia": 47.5}
ANYWHERE, EUROPE = "a" * 20, "e" * 20
# A model large enough that a prompt of a few thousand tokens takes longer than a trip.
PROFILE = {"prefill_token_s": 3e-4}
_texts = count()


def conversation(words=4000):
    return [{"role": "user", "content": f"Text {next(_texts)}:" + " word" * words}]


class Regions:
    def __init__(self, net, hosts):
        self.net, self.hosts = net, hosts

    def call(self, region, path, body=None, key=ANYWHERE, method=None):
        data, headers = body and json.dumps(body).encode(), {"x-api-key": key}
        request = Request(f"http://127.0.0.1:8000{path}", data, headers, method=method)
        with self.hosts[region].entered():
            try:
                reply = build_opener(ProxyHandler({})).open(request, timeout=120)
            except HTTPError as refusal:
                reply = refusal
            with reply:
                return reply.status, reply.headers, json.load(reply)

    def chat(self, region, messages, key=ANYWHERE):
        """Which region served it, and its cached tokens."""
        body, began_s = {"model": MODEL, "messages": messages, "max_tokens": 1}, time.monotonic()
        status, headers, reply = self.call(region, "/v1/chat/completions", body, key)
        assert status == 200, reply
        served = headers["x-warmroute-region"]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        print(f"{region} -> {served}: {cached} cached, {time.monotonic() - began_s:.2f} s")
        return served, cached

    def respond(self, region, key=ANYWHERE, **more):
        body = {"model": MODEL, "input": "Hello", "max_output_tokens": 1, **more}
        status, _, reply = self.call(region, "/v1/responses", body, key)
        assert status == 200, reply
        return reply["id"]

    def finds(self, region, id):
        return self.call(region, f"/v1/responses/{id}")[0] == 200

    def seen_from(self, region):
        return {each["name"]: each for each in self.call(region, "/status")[2]["regions"]}

    def joined(self):
        views = [each for name in self.hosts for each in self.seen_from(name).values()]
        return all(v["connected"] and v["models"] and v["upload_bytes_per_s"] for v in views)

    def roams_with_its_cache(self, first, then):
        """A stall of this machine makes a summary stale, so callers try until it does."""
        messages = conversation()
        home, _ = self.chat(first, messages)
        time.sleep(0.5)
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        served, cached = self.chat(then, messages)
        return served == home != then and cached > 3900


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    tokenizer()  # Its files cannot be fetched from a namespace.
    with network() as net, ExitStack() as stack:
        hosts = {name: net.host(delay_ms) for name, delay_ms in DELAYS_MS.items()}
        paths = write_configurations(
            tmp_path_factory.mktemp("regions"),
            {name: f"{host.address}:8443" for name, host in hosts.items()},
            tenants=[
                {"name": "anywhere", "keys": ANYWHERE},
                {"name": "europe", "keys": EUROPE, "regions": "eu"},
            ],
            models=[{"engine": "sim", "workers": 1, "profile": PROFILE}],
        )
        fleets = []
        for name, host in hosts.items():
            # So that some calls between regions land on a router that does not lead.
            arguments = str(paths[name]), "--routers", "2" if name == "us" else "1"
            command = [*host.prefix, *WARMROUTE]
            running = local_fleet(*arguments, command=command, port=8000, wait=False)
            fleets.append(stack.enter_context(running))
        for fleet in fleets:
            fleet.wait_for_output("Ready at")
        regions = Regions(net, hosts)
        wait_until(regions.joined)
        yield regions
        assert not [fleet.output() for fleet in fleets if "Traceback" in fleet.output()]


def test_round_trips_are_measured(regions):
    for name in DELAYS_MS:
        for other, seen in regions.seen_from(name).items():
            took_ms, rate = 1000 * seen["round_trip_s"], seen["upload_bytes_per_s"]
            print(f"{name} to {other}: {took_ms:.0f} ms, {rate / 1e6:.1f} MB/s")
            assert took_ms > 1.9 * (DELAYS_MS[name] + DELAYS_MS[other])


def test_a_conversation_stays_with_its_cache(regions):
    wait_until(lambda: regions.roams_with_its_cache("us", "asia"))
    assert regions.chat("asia", conversation(10))[0] == "asia"

    def all_are_counted():
        sent, received = regions.seen_from("asia")["us"], regions.seen_from("us")["asia"]
        return sent["forwarded"] == received["received"] > 0

    wait_until(all_are_counted)


def test_saturation_spills_over_but_not_past_a_limit(regions):
    def burst(key):
        with ThreadPoolExecutor(6) as threads:
            replies = threads.map(lambda _: regions.chat("eu", conversation(3000), key), range(6))
            return {served for served, _ in replies}

    wait_until(lambda: burst(ANYWHERE) > {"eu"})
    assert burst(EUROPE) == {"eu"}
    assert regions.call("us", "/v1/models", key=EUROPE)[0] == 403


def test_a_region_that_is_cut_off_serves_alone_and_catches_up(regions):
    doomed = regions.respond("us")
    kept = regions.respond("asia", previous_response_id=doomed)
    regions.net.cut(regions.hosts["asia"])
    cut_s = time.monotonic()
    wait_until(lambda: not any(each["connected"] for each in regions.seen_from("asia").values()))
    print(f"The cut was noticed in {time.monotonic() - cut_s:.1f} s")
    assert regions.chat("asia", conversation(100))[0] == "asia"
    made = regions.respond("asia", previous_response_id=kept)
    assert regions.call("us", f"/v1/responses/{doomed}", method="DELETE")[0] == 200
    assert regions.finds("asia", doomed) and not regions.finds("eu", made)

    regions.net.heal()
    healed_s = time.monotonic()
    wait_until(lambda: regions.joined() and not regions.finds("asia", doomed))
    print(f"It had caught up in {time.monotonic() - healed_s:.1f} s")
    wait_until(lambda: regions.finds("eu", made))
    assert not any(regions.finds(name, doomed) for name in DELAYS_MS)
    wait_until(lambda: regions.roams_with_its_cache("asia", "eu"))
