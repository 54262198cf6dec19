"""The admin calls that make, list and end leases."""

import pytest

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, new_text, run_fleet
from tests.support.watching import eventually
from warmroute.router.tenants import TenantSettings, TenantsSettings

GEMINI = f"/v1beta/models/{MODEL}:generateContent"
DIALECTS = {
    CHAT: lambda rules, ask: {
        "messages": [{"role": "system", "content": rules}, {"role": "user", "content": ask}],
        "stream": True,
    },
    "/v1/messages": lambda rules, ask: {
        "system": rules,
        "messages": [{"role": "user", "content": ask}],
        "max_tokens": 2,
    },
    "/v1/responses": lambda rules, ask: {"instructions": rules, "input": ask},
    GEMINI: lambda rules, ask: {
        "systemInstruction": {"parts": [{"text": rules}]},
        "contents": [{"parts": [{"text": ask}]}],
    },
}


async def call(fleet, method, path, body=None, **options):
    async with fleet.http.request(method, fleet.url + path, json=body, **options) as reply:
        return reply.status, await reply.json()


async def leases(fleet):
    return (await call(fleet, "GET", "/admin/leases"))[1]["leases"]


def instructions(words=600):
    return {"messages": [{"role": "system", "content": new_text(words)}]}


@pytest.mark.parametrize("path", DIALECTS)
async def test_a_prewarmed_prompt_is_hit_and_renewed_by_another_question(fleet, worker, path):
    rules, body = new_text(600), DIALECTS[path]
    sample = body(rules, new_text(40))
    status, result = await call(fleet, "POST", f"/admin/prewarm{path}?lifetime_s=90", sample)
    assert (status, result["worker"], result["markers"]) == (200, "w0", ["granted"] * 2)
    assert worker.tap.last_body["max_tokens"] == 1
    held = await leases(fleet)
    assert [(lease["lifetime_s"], lease["cached"]) for lease in held] == [(90, True)] * 2
    assert held[1]["tokens"] == result["leased_tokens"] > held[0]["tokens"] >= 592

    short, long = fleet.pool.dispatcher.scheduler.leases
    async with fleet.http.post(fleet.url + path, json=body(rules, "And this?")) as reply:
        assert int(reply.headers["x-warmroute-predicted-cached-tokens"]) == held[0]["tokens"]
        await reply.read()
    assert short.expires_s > long.expires_s


async def test_a_completion_is_leased_whole(fleet, worker):
    body = {"prompt": list(range(100, 741))}
    _, result = await call(fleet, "POST", "/admin/prewarm/v1/completions", body)
    assert (result["prompt_tokens"], result["leased_tokens"]) == (641, 640)


async def test_a_requests_own_marker_says_where_and_the_call_says_how_long(fleet, worker):
    marked = {"type": "text", "text": new_text(600), "cache_control": {"type": "ephemeral"}}
    content = [marked, {"type": "text", "text": new_text(300)}]
    await call(
        fleet, "POST", f"/admin/prewarm{CHAT}", {"messages": [{"role": "user", "content": content}]}
    )
    (lease,) = await leases(fleet)
    assert lease["lifetime_s"] == 3600 and 600 < lease["tokens"] < 700


async def test_a_lease_past_the_budget_is_refused_in_the_reply_and_the_metrics(fleet):
    await fleet.add_worker("w0", cache_tokens=2048)
    results = [
        await call(fleet, "POST", f"/admin/prewarm{CHAT}", instructions(n)) for n in (600, 1200)
    ]
    assert [result["markers"] for _, result in results] == [["granted"], ["refused"]]
    assert await fleet.metric("leases") == await fleet.metric("leases_denied_total") == 1
    assert await fleet.metric("worker_leased_blocks") == results[0][1]["leased_tokens"] // 16


async def test_a_lease_ends_when_told_to_or_when_its_time_is_up(fleet, worker):
    for query in ("", "?lifetime_s=0.2"):
        await call(fleet, "POST", f"/admin/prewarm{CHAT}{query}", instructions())

    async def one_is_left():
        return len(await leases(fleet)) == 1

    await eventually(one_is_left)
    (lease,) = await leases(fleet)
    ends = [(await call(fleet, "DELETE", f"/admin/leases/{lease['id']}"))[0] for _ in range(2)]
    assert ends == [200, 404] and not await leases(fleet)


async def test_a_lease_on_a_worker_that_dies_is_warmed_on_another(fleet):
    workers = {name: await fleet.add_worker(name) for name in ("w0", "w1")}
    _, result = await call(fleet, "POST", f"/admin/prewarm{CHAT}", instructions())
    await workers.pop(result["worker"]).tap.kill()
    await eventually(lambda: fleet.metric("errands_total", reason="rewarm", outcome="computed"))
    (lease,) = await leases(fleet)
    assert [lease["worker"]] == list(workers) and lease["cached"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (f"{CHAT}?lifetime_s=0", instructions(), 400, "lifetime_s"),
        (f"{CHAT}?lifetime_s=nan", instructions(), 400, "lifetime_s"),
        (f"{CHAT}?lifetime=5", instructions(), 400, "unknown field `lifetime`"),
        (f"{CHAT}?tenant=nobody", instructions(), 400, "no tenant nobody"),
        (CHAT, {"messages": []}, 400, "no messages"),
        (CHAT, {"messages": [5]}, 400, "`messages`"),
        ("/v1/embeddings", {"input": "x"}, 404, "no route"),
    ],
)
async def test_a_bad_call_is_told_why(fleet, worker, path, body, status, cause):
    got, reply = await call(fleet, "POST", f"/admin/prewarm{path}", body)
    assert got == status and cause in reply["error"]["message"]


async def test_only_the_admin_prewarms_and_only_the_named_tenants_cache():
    tenants = [TenantSettings(name, [f"key-{name}"]) for name in "ab"]
    async with run_fleet(tenants=TenantsSettings(tenants, admin_key="key-admin")) as fleet:
        await fleet.add_worker("w0")
        body = instructions() | {"max_tokens": 1}

        async def as_(who, method, path):
            return await call(fleet, method, path, body, headers={"x-api-key": f"key-{who}"})

        prewarm = f"/admin/prewarm{CHAT}"
        guarded = [("POST", prewarm), ("GET", "/admin/leases"), ("DELETE", "/admin/leases/1")]
        guarded += [(method, "/admin/workers/w0/drain") for method in ("POST", "DELETE")]
        assert {(await as_("a", *each))[0] for each in guarded} == {401}
        assert "Name the tenant" in (await as_("admin", "POST", prewarm))[1]["error"]["message"]
        assert (await as_("admin", "POST", f"{prewarm}?tenant=a"))[1]["markers"] == ["granted"]
        usages = [(await as_(who, "POST", CHAT))[1]["usage"] for who in "ab"]
        assert [u["prompt_tokens_details"]["cached_tokens"] > 500 for u in usages] == [True, False]
