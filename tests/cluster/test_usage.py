import asyncio
import csv
import json

import pytest
from click.testing import CliRunner

from tests.support.builtin import MODEL
from tests.support.fleet import chat, new_text, run_fleet
from warmroute.cluster.cli import main
from warmroute.router.store import Tally


async def usage(fleet, *flags, code=0):
    arguments = ["usage", "--port", fleet.url.rpartition(":")[2], *map(str, flags)]
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


async def test_served_requests_are_reported_with_the_time_saved():
    async with run_fleet() as fleet:
        await fleet.add_worker("a")
        request = chat(new_text(800))
        served = [await fleet.serve(**request) for _ in range(3)]
        (row,) = json.loads(await usage(fleet, "--json", "--since", "1d"))["usage"]
    read = sum(each.cached_tokens for each in served)
    assert (row["model"], row["requests"], row["read_tokens"]) == (MODEL, 3, read)
    assert row["uncached_tokens"] == sum(each.prompt_tokens for each in served) - read < read
    assert row["gpu_saved_s"] > 0
    assert row["charge"] is None


@pytest.fixture
async def counted():
    async with run_fleet() as fleet:
        tally = Tally(6_000_000, 1_000_000, 1_000_000, 500_000, requests=7, saved_s=90.0)
        fleet.router.store.count("shop", "big", tally)
        fleet.router.store.count("=1+1", "[/bold]\x1b[2J", Tally(0, 0, 10, 1))
        yield fleet


async def test_charges_are_at_the_operators_prices(counted, tmp_path):
    (prices := tmp_path / "prices.yaml").write_text(
        "big: {input: 2, read: 0.1, write: 2.5, output: 10, gpus: 4}"
    )
    report = json.loads(await usage(counted, "--json", "--prices", prices))
    unpriced, shop = report["usage"]
    assert (shop["charge"], shop["uncached_charge"]) == (10.1, 21)
    assert (shop["hit_share"], shop["gpu_saved_s"]) == (0.75, 360)
    assert (unpriced["charge"], report["total"]["charge"]) == (None, 10.1)
    assert "no price" in await usage(counted, "--prices", prices)


async def test_names_stay_text(counted):
    rows = list(csv.DictReader((await usage(counted, "--csv")).splitlines()))
    assert [row["tenant"] for row in rows] == ["'=1+1", "shop"]
    assert rows[0]["model"] == r"[/bold]\x1b[2J"
    assert r"[/bold]\x1b[2J" in await usage(counted)


async def test_a_period_and_a_tenant_narrow_the_report(counted):
    assert "No usage of the model bg from" in await usage(counted, "--model", "bg")
    assert "No usage" in await usage(counted, "--since", "2001-01", "--until", "2001-02-01T09:00")
    assert "=1+1" not in await usage(counted, "--tenant", "shop")
    assert "is not like" in await usage(counted, "--since", "01/02/2027", code=2)
    assert "later hour" in await usage(counted, "--since", "1d", "--until", "2d", code=1)
    assert (await counted.get("/admin/usage?since_s=x"))[0] == 400
