from tests.support.builtin import sim_engine
from warmroute.benchmarks.warm_cold import measure


async def test_cold_rounds_miss_and_warm_rounds_hit_the_whole_prefix():
    async with sim_engine() as url:
        samples = await measure(f"{url}/v1", prefix_tokens=2000, rounds=2)
    # The template opens with a system prompt of its own.
    assert [run.cached_tokens for run in samples["cold"]] == [16, 16]
    assert [run.cached_tokens for run in samples["warm"]] == [2032, 2032]
    assert all(2000 < run.prompt_tokens < 2060 for run in samples["cold"])
