"""Leases, drains, restarts and KV copies on engines of the official vLLM wheel."""

import pytest

from tests.support import upkeep_scenarios as scenarios
from tests.support.builtin import QUICK
from tests.support.fleet import chat, new_text
from tests.support.vllm import weightless_fleet
from tests.support.watching import eventually


async def test_leases_outlast_traffic_that_would_evict_them(vllm_engines):
    sizes = {"leases": 4, "lifetimes": 1, "prompt_tokens": 500, "output_tokens": 32}
    on = await scenarios.leases_under_pressure(vllm_engines, True, QUICK, **sizes)
    assert on.hit_share == 1 and on.errands and on.errand_time_share <= 0.03, on
    sizes["output_tokens"] = 1
    off = await scenarios.leases_under_pressure(vllm_engines, False, QUICK, **sizes)
    assert (off.hit_share, off.errands) == (0, 0)


@pytest.mark.parametrize("change", [scenarios.drain_one, scenarios.restart_all])
async def test_a_change_of_workers_fails_nothing_and_keeps_the_hits(vllm_engines, change):
    sizes = {"documents": 6, "output_tokens": 8}
    on = await scenarios.change_under_traffic(vllm_engines, True, change, **sizes)
    off = await scenarios.change_under_traffic(vllm_engines, False, change, **sizes)
    assert on.failed == off.failed == off.errands == 0
    assert on.kept >= 0.9 and on.kept > off.kept, (on, off)


@pytest.fixture
def nixl_engines():
    """The connector's scheduler half is vLLM's own. With no weights, no bytes move."""
    with weightless_fleet(2, kv_transfer=True) as engines:
        yield engines


async def test_a_drain_copies_a_prefix_through_the_nixl_connector(nixl_engines, fleet):
    for number, engine in enumerate(nixl_engines):
        await fleet.attach(f"v{number}", engine.url)
    request = chat(new_text(700), extra_body={"cache_salt": "s"})
    first = await fleet.serve(**request)
    await fleet.holds(700 // 16)
    fleet.pool.dispatcher.drain([first.worker])
    await eventually(lambda: fleet.view(first.worker).drained)
    assert await fleet.metric("errands_total", reason="drain", outcome="copied") == 1
    second = await fleet.serve(**request)
    assert second.worker != first.worker
    assert second.predicted_tokens == second.cached_tokens >= 688
    receiver = fleet.view(second.worker).info.url
    async with fleet.http.get(f"{receiver}/metrics") as reply:
        rows = (await reply.text()).splitlines()
    (copied,) = [r for r in rows if r.startswith("vllm:external_prefix_cache_hits_total")]
    assert float(copied.split()[-1]) >= 688
