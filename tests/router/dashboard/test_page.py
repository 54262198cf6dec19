"""The dashboard in a real browser."""

import re
import shutil
from contextlib import AsyncExitStack
from urllib.parse import unquote

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.regions import World, tenant
from warmroute.protos.heartbeat_pb2 import EXACT, Heartbeat, WorkerInfo
from warmroute.router.tenants import TenantSettings, TenantsSettings

MARKUP = "=1+1<b>x</b><img src=x onerror=alert(1)>"
KEY, ADMIN_KEY = "k" * 20, "a" * 20
_A_POINT = re.compile(r"M[\d.]+ [\d.]+h0")
expect.set_options(timeout=60_000)


@pytest.fixture
async def page(monkeypatch):
    """The test fails on a script's error, a breach of the policy, or a fetch from elsewhere."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    monkeypatch.setattr("warmroute.router.dashboard._FRESH_S", 0)
    faults = []

    def logged(line):
        if line.type == "error" and "the server responded with a status of 40" not in line.text:
            faults.append(line.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", logged)
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
    assert faults == []


async def send(fleet, body, request_id="none", key=KEY):
    headers = {"x-api-key": key, "x-request-id": request_id}
    async with fleet.http.post(fleet.url + CHAT, json=body, headers=headers) as reply:
        assert reply.status == 200, await reply.text()
        await reply.read()
        return reply.headers


async def test_it_shows_a_fleet_behind_an_admin_key_and_names_stay_text(page):
    tenants = TenantsSettings([TenantSettings(f"t{MARKUP}", [KEY])], admin_key=ADMIN_KEY)
    async with run_fleet(tenants=tenants, region=f"r{MARKUP}") as fleet:
        for name in "ab":
            await fleet.add_worker(name + MARKUP, served_names=[f"m{MARKUP}"])
        system = f"secret {MARKUP} {new_text(600)}"
        for at, stamp in enumerate("1112"):
            body = chat(f"Question {at}", model=f"m{MARKUP}", stream=True)
            body["messages"].insert(0, {"role": "system", "content": stamp + system})
            headers = await send(fleet, body | {"cache_control": {"type": "ephemeral"}}, f"id/{at}")
        for path in ("/admin/dashboard", "/admin/requests/id/3"):
            assert (await fleet.get(path))[0] == 401

        response = await page.goto(f"{fleet.url}/dashboard")
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        assert MARKUP not in await response.text()
        for key in (KEY, ADMIN_KEY):
            await page.fill("#key", key)
            await page.press("#key", "Enter")
            await expect(page.locator("#notice")).to_have_text(
                "That is not the admin key." if key == KEY else ""
            )
        await expect(page.locator("#place")).to_have_text(f"region r{MARKUP}")
        await expect(page.locator("#workers h3")).to_contain_text(f"m{MARKUP}")
        names = page.locator("#workers td:first-child")
        await expect(names).to_have_text([f"a{MARKUP}", f"b{MARKUP}"])
        cached, prompt = [
            sum(getattr(tally, name) for tally in fleet.router.journal.tallies.values())
            for name in ("cached_tokens", "prompt_tokens")
        ]
        await expect(page.locator("#figures strong").first).to_have_text(f"{cached / prompt:.0%}")
        await expect(page.locator("#hits path.warm")).to_have_attribute("d", _A_POINT)
        await expect(page.locator("#ttft path.cool")).to_have_attribute("d", _A_POINT)
        await expect(page.locator("#reasons")).to_contain_text("System changed")
        for panel in ("#prefixes", "#leases", "#requests"):
            await expect(page.locator(f"{panel} tbody tr").first).to_contain_text(f"t{MARKUP}")
        await expect(page.locator("#prefixes td:last-child")).to_contain_text(MARKUP)

        await expect(page.locator("#decision h3")).to_have_text("id/3")
        await page.get_by_role("button", name="id/1").click()
        await expect(page.locator("#decision")).to_contain_text("Hit.")
        await page.fill("#wanted", headers["x-request-id"])
        await page.press("#wanted", "Enter")
        await expect(page.locator("#decision")).to_contain_text("System changed")
        await expect(page.locator("#decision tbody tr")).to_have_count(2)
        chosen = page.locator("#decision .chosen td").first
        await expect(chosen).to_have_text(f"{unquote(headers['x-warmroute-worker'])} ✓")
        await page.fill("#wanted", MARKUP)
        await page.press("#wanted", "Enter")
        await expect(page.locator("#decision")).to_contain_text("has that id")
        assert await page.locator("b, img").count() == 0
        admin = {"authorization": f"Bearer {ADMIN_KEY}"}
        async with fleet.http.get(f"{fleet.url}/admin/dashboard", headers=admin) as reply:
            assert "secret" not in await reply.text()
        await page.reload()
        await expect(page.locator("main")).to_be_visible()
        await page.goto("about:blank")


async def test_many_workers_are_a_heat_map_with_the_sick_ones_listed(page):
    async with run_fleet() as fleet:
        await page.goto(f"{fleet.url}/dashboard")
        await expect(page.locator("#workers")).to_have_text("No worker has joined yet.")
        await fleet.add_worker("w0")
        for number in range(1, 256):
            info = WorkerInfo()
            info.CopyFrom(fleet.view("w0").info)
            info.name = f"w{number}"
            beat = Heartbeat(worker=info, snapshot=True, serving=number != 77, knowledge=EXACT)
            fleet.pool.dispatcher.observe(info.name, beat)
        await expect(page.locator(".heat i")).to_have_count(256)
        await expect(page.locator(".heat i.bad")).to_have_count(1)
        await page.select_option("#measure", "cache fill")
        await expect(page.locator(".heat i").first).to_have_attribute(
            "title", "w0: up, cache fill 0%"
        )
        await expect(page.locator("#workers tbody tr")).to_have_count(8)
        await expect(page.locator("#workers td").first).to_have_text("w77")
        await page.goto("about:blank")


async def test_regions_and_a_forwarded_request(page):
    async with AsyncExitStack() as stack:
        world = await World(stack, ("us", "eu", "asia")).start()
        us, eu = [await world.add(name, [tenant(KEY)]) for name in ("us", "eu")]
        await eu.add_worker("w0")
        await world.joined()
        await send(us, chat(new_text()))
        await page.goto(f"{us.url}/dashboard")
        row = page.locator("#regions tbody tr", has_text="eu")
        await expect(row).to_contain_text("connected")
        await expect(row.locator("td").nth(4)).to_have_text("1")
        await expect(page.locator("#regions tr", has_text="asia")).to_contain_text("cut off")
        await expect(page.locator("#requests tbody tr")).to_contain_text("region eu")
        await page.goto("about:blank")


async def test_another_sites_page_gets_no_data():
    async with run_fleet() as fleet:
        url = f"{fleet.url}/admin/dashboard"
        async with fleet.http.get(url, headers={"sec-fetch-site": "cross-site"}) as reply:
            assert reply.status == 403
