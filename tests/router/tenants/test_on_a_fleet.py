"""Tenants on every route, through a real router."""

import json
import logging
import secrets
from dataclasses import dataclass

import pytest
from aiohttp import web

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat
from tests.support.watching import eventually
from warmroute.router.store import StoreSettings, Tally

GEMINI = f"/v1beta/models/{MODEL}:generateContent"


@dataclass(frozen=True)
class Api:
    path: str
    key_header: str
    body: object
    # Keys that lead to the cached tokens in a reply.
    cached: str
    # How its errors for 401 and 429 name themselves.
    errors: tuple[str, str]


def gemini_body(text):
    return {"contents": [{"parts": [{"text": text}]}], "generationConfig": {"maxOutputTokens": 2}}


OPENAI_ERRORS = ("invalid_api_key", "rate_limit_error")
CHAT_CACHED = "usage.prompt_tokens_details.cached_tokens"
APIS = {
    "chat": Api(CHAT, "Authorization", chat, CHAT_CACHED, OPENAI_ERRORS),
    "completions": Api(
        "/v1/completions",
        "Authorization",
        lambda text: {"model": MODEL, "prompt": text, "max_tokens": 2},
        CHAT_CACHED,
        OPENAI_ERRORS,
    ),
    "responses": Api(
        "/v1/responses",
        "Authorization",
        lambda text: {"model": MODEL, "input": text, "max_output_tokens": 16},
        "usage.input_tokens_details.cached_tokens",
        OPENAI_ERRORS,
    ),
    "anthropic": Api(
        "/v1/messages",
        "x-api-key",
        chat,
        "usage.cache_read_input_tokens",
        ("authentication_error", "rate_limit_error"),
    ),
    "gemini": Api(
        GEMINI,
        "x-goog-api-key",
        gemini_body,
        "usageMetadata.cachedContentTokenCount",
        ("UNAUTHENTICATED", "RESOURCE_EXHAUSTED"),
    ),
}


def fresh_text():
    return secrets.token_hex(8) + " word" * 200


async def call(fleet, tenant, method, path, body=None, key_header="Authorization"):
    key = f"Bearer key-{tenant}" if key_header == "Authorization" else f"key-{tenant}"
    headers = {key_header: key} if tenant else {}
    async with fleet.http.request(method, fleet.url + path, json=body, headers=headers) as reply:
        return reply, await reply.text()


async def cached_tokens(fleet, tenant, api, text, **more):
    reply, body = await call(fleet, tenant, "POST", api.path, api.body(text) | more, api.key_header)
    assert reply.status == 200, body
    found = json.loads(body)
    for key in api.cached.split("."):
        found = found.get(key, 0)
    return found, int(reply.headers["x-warmroute-predicted-cached-tokens"])


@pytest.fixture(params=["sim", "vllm"])
def vllm_url(request):
    return request.getfixturevalue("vllm_engines")[0].url if request.param == "vllm" else None


async def test_two_tenants_never_get_each_others_hit(keyed_fleet, vllm_url):
    # A new secret, since other tests have used these engines.
    fleet = await keyed_fleet(secret=secrets.token_hex())
    await (fleet.attach("w0", vllm_url) if vllm_url else fleet.add_worker("w0"))
    for name, api in APIS.items():
        text = fresh_text()
        cold, _ = await cached_tokens(fleet, "a", api, text)
        # Only the template's own opening may be known from a tenant's earlier prompts.
        assert cold <= 32, name
        assert (await cached_tokens(fleet, "a", api, text))[0] >= 200, name
        assert max(await cached_tokens(fleet, "b", api, text)) <= cold, name
        assert (await cached_tokens(fleet, "b", api, text))[0] >= 200, name
    # Not even with the salt that the engine was given for the other tenant.
    text, salt = fresh_text(), fleet.router.tenants.named("a").salt(None)
    await cached_tokens(fleet, "a", APIS["chat"], text)
    assert await cached_tokens(fleet, "b", APIS["chat"], text, cache_salt=salt) == (0, 0)
    assert await cached_tokens(fleet, "a", APIS["chat"], text, cache_salt="mine") == (0, 0)


async def test_a_restarted_router_with_the_same_secret_finds_the_cache(keyed_fleet):
    first, text = await keyed_fleet(), fresh_text()
    worker = await first.add_worker("w0")
    await cached_tokens(first, "a", APIS["chat"], text)
    for secret, hits in [("secret", True), ("another", False)]:
        fleet = await keyed_fleet(secret=secret)
        await fleet.attach("w0", worker.tap.url)
        assert bool((await cached_tokens(fleet, "a", APIS["chat"], text))[0]) == hits


async def test_pooling_routes_are_salted_and_no_key_reaches_an_engine_or_a_log(keyed_fleet, caplog):
    caplog.set_level(logging.DEBUG, "warmroute")
    fleet, seen = await keyed_fleet(), []
    tap = (await fleet.add_worker("w0")).tap
    handle = tap._forward

    async def record(request, body):
        if request.path not in paths:
            return await handle(request, body)
        seen.append((json.loads(body)["cache_salt"], f"{request.raw_headers}{request.url}{body}"))
        return web.json_response({})

    paths, tap._forward = ["/v1/embeddings", "/v1/rerank", "/v1/score"], record
    for path in paths:
        await call(fleet, "b", "POST", f"{path}?key=key-b", {"model": MODEL, "input": "Hello"})
    assert [salt for salt, _ in seen] == [fleet.router.tenants.named("b").salt(None)] * 3
    assert "key-b" not in str(seen) + caplog.text


async def test_every_route_with_data_needs_its_kind_of_key(keyed_fleet):
    fleet = await keyed_fleet()
    table = fleet.router._routes
    routes = [route for routes in table._by_path.values() for route in routes]
    routes += [route for _, route in table._by_pattern]
    # The dashboard's page holds no data.
    assert {route.path for route in routes if route.access == "anyone"} == {"/health", "/dashboard"}
    for route in routes:
        path = getattr(route.path, "pattern", route.path)
        assert route.access == "admin" or not path.startswith(("/admin", "/status", "/metrics"))
    await fleet.add_worker("w0")
    for path, statuses in {
        "/health": [200, 200, 200],
        "/v1/models": [401, 200, 401],
        "/status": [401, 401, 200],
        "/metrics": [401, 401, 200],
    }.items():
        replies = [await call(fleet, who, "GET", path) for who in (None, "a", "admin")]
        assert [reply.status for reply, _ in replies] == statuses, path


async def test_refusals_have_each_dialects_shape_and_spare_other_tenants(keyed_fleet, monkeypatch):
    monkeypatch.setattr("warmroute.router.tenants.tenant.monotonic", lambda: 0)
    fleet = await keyed_fleet({"requests_per_minute": 1})
    await fleet.add_worker("w0")
    await cached_tokens(fleet, "a", APIS["chat"], "Hello")
    for api in APIS.values():
        for tenant, status, name in zip(["unknown", "a"], [401, 429], api.errors, strict=True):
            reply, body = await call(fleet, tenant, "POST", api.path, api.body("x"), api.key_header)
            assert reply.status == status
            assert name in json.loads(body)["error"].values()
        assert reply.headers["Retry-After"] == "60"
        await cached_tokens(fleet, "b", api, "Hello")


async def test_cached_reads_pass_the_token_limit_and_are_recorded(keyed_fleet):
    fleet = await keyed_fleet({"tokens_per_minute": 3000})
    await fleet.add_worker("w0")
    api, text = APIS["completions"], "word " * 2000
    await cached_tokens(fleet, "a", api, text)
    await fleet.holds(124)
    hits = [(await cached_tokens(fleet, "a", api, text))[0] for _ in range(9)]
    assert min(hits) >= 1984
    total = Tally(requests=0)
    for hour in await fleet.router.store.usage(0, 1e12):
        assert (hour.tenant, hour.model) == ("a", MODEL)
        total.add(hour.tally)
    assert total.saved_s > 0
    total.saved_s = 0
    assert total == Tally(sum(hits), 0, 10 * 2001 - sum(hits), 20, requests=10)
    await cached_tokens(fleet, "a", api, "other " * 8000)
    assert (await call(fleet, "a", "POST", api.path, api.body("Hello")))[0].status == 429


async def test_a_client_that_leaves_is_still_charged(keyed_fleet):
    fleet = await keyed_fleet({"tokens_per_minute": 10})
    await fleet.add_worker("w0")
    body = chat(fresh_text(), stream=True, max_tokens=20_000, ignore_eos=True)
    headers = {"x-api-key": "key-a"}
    async with fleet.http.post(fleet.url + CHAT, json=body, headers=headers) as reply:
        await reply.content.readany()
    await eventually(lambda: fleet.router.store.usage(0, 1e12))
    (hour,) = await fleet.router.store.usage(0, 1e12)
    assert hour.tally.uncached_tokens > 200
    assert hour.tally.output_tokens > 0
    assert (await call(fleet, "a", "POST", CHAT, chat()))[0].status == 429


async def test_stored_things_are_their_tenants_alone(keyed_fleet):
    fleet = await keyed_fleet()
    await fleet.add_worker("w0")
    ask, text = APIS["responses"].body, fresh_text()
    id = json.loads((await call(fleet, "a", "POST", "/v1/responses", ask(text)))[1])["id"]
    cache = {"model": MODEL, "contents": gemini_body(text)["contents"]}
    name = json.loads((await call(fleet, "a", "POST", "/v1beta/cachedContents", cache))[1])["name"]
    calls = [
        ("GET", f"/v1/responses/{id}"),
        ("GET", f"/v1/responses/{id}/input_items"),
        ("POST", "/v1/responses", ask("More") | {"previous_response_id": id}),
        ("GET", f"/v1beta/{name}"),
        ("PATCH", f"/v1beta/{name}", {"ttl": "600s"}),
        ("POST", GEMINI, gemini_body("More") | {"cachedContent": name}),
        ("DELETE", f"/v1/responses/{id}"),
        ("DELETE", f"/v1beta/{name}"),
    ]
    assert name not in (await call(fleet, "b", "GET", "/v1beta/cachedContents"))[1]
    assert name in (await call(fleet, "a", "GET", "/v1beta/cachedContents"))[1]
    for each in calls:
        assert (await call(fleet, "b", *each))[0].status in (400, 403, 404), each
        assert (await call(fleet, "a", *each))[0].status == 200, each


async def test_generations_go_on_while_the_store_is_down(keyed_fleet, tmp_path):
    fleet = await keyed_fleet(store=StoreSettings(f"postgresql:///none?host={tmp_path}"))
    await fleet.add_worker("w0")
    for name, api in APIS.items():
        options = {"store": False} if name == "responses" else {}
        await cached_tokens(fleet, "a", api, "Hello", **options)
    reply, _ = await call(fleet, "a", "POST", "/v1/responses", APIS["responses"].body("Hello"))
    assert reply.status == 503
    assert json.loads((await call(fleet, "admin", "GET", "/status"))[1])["store_problem"]


async def test_two_tenants_names_for_an_image_never_meet(keyed_fleet):
    fleet = await keyed_fleet()
    tap, names = (await fleet.add_worker("w0")).tap, []
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}, "uuid": "one"}
    for tenant in "aab":
        await call(fleet, tenant, "POST", CHAT, chat([image]))
        names.append(tap.last_body["messages"][0]["content"][0]["uuid"])
    assert names[0] == names[1] != names[2]
