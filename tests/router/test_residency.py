"""From an engine's cache, through its agent and gRPC, to the router's prediction."""

from urllib.parse import urlsplit

from tests.support.builtin import MODEL, sim_engine
from tests.support.fleet import chat, new_text
from tests.support.watching import eventually
from warmroute.protos.heartbeat_pb2 import BLIND, EXACT, UNCERTAIN
from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.workers.feed import Feed


def tokens(*blocks, size=16):
    """A prompt of whole blocks, each of one repeated token, and one token more."""
    prompt = [token for token in blocks for _ in range(size)] + [9]
    return {"model": MODEL, "prompt": prompt, "max_tokens": 1}


async def hits(fleet, request):
    served = await fleet.serve(**request)
    return served.predicted_tokens, served.cached_tokens


async def test_the_same_text_after_another_prefix_is_no_match(fleet, worker):
    await fleet.serve(**tokens(100, 101, 102))
    await fleet.holds(3)
    assert await hits(fleet, tokens(200, 101, 102)) == (0, 0)
    assert await hits(fleet, tokens(100, 201, 102)) == (16, 16)


async def test_each_workers_block_size_is_learned(fleet):
    await fleet.add_worker("w0", block_size=8, adapters=["a"])
    await fleet.add_worker("w1", block_size=64, adapters=["b"])
    for adapter, blocks, cached in [("a", 12, 96), ("b", 13, 64)]:
        request = tokens(100, size=100) | {"model": adapter}
        await fleet.serve(**request)
        await fleet.holds(blocks)
        assert await hits(fleet, request) == (cached, cached)


async def test_an_evicted_prefix_is_not_predicted(fleet):
    await fleet.add_worker("w0", cache_tokens=8 * 16)
    await fleet.serve(**tokens(*range(100, 105)))
    await fleet.holds(5)
    await fleet.serve(**tokens(*range(200, 205)))
    await fleet.holds(7)
    assert await hits(fleet, tokens(*range(100, 105))) == (32, 32)


async def test_a_restart_at_the_same_address_clears_residency(fleet, worker):
    await fleet.serve(**tokens(100, 101))
    await fleet.holds(2)
    await worker.engine.aclose()
    await worker.engine.enter_async_context(sim_engine(port=urlsplit(worker.tap.engine_url).port))

    def is_back():
        view = fleet.view("w0")
        return view.usable and view.knowledge == EXACT and not view.resident_blocks

    await eventually(is_back)
    assert await hits(fleet, tokens(100, 101)) == (0, 0)
    await fleet.holds(2)
    assert await hits(fleet, tokens(100, 101)) == (32, 32)


async def test_a_reset_clears_residency_by_the_next_step(fleet, worker):
    await fleet.serve(**tokens(100, 101))
    await fleet.holds(2)
    async with fleet.http.post(worker.tap.engine_url + "/reset_prefix_cache") as reply:
        assert (await reply.json())["success"]
    await fleet.serve(**tokens())
    await eventually(lambda: not fleet.view("w0").resident_blocks)
    assert await hits(fleet, tokens(100, 101)) == (0, 0)


async def test_an_uncertain_worker_is_relearned_from_its_hits(fleet, monkeypatch):
    replay = Feed.replay

    async def replay_without_the_first_batch(self):
        async for batch in replay(self):
            if batch[0] > 0:
                yield batch

    monkeypatch.setattr(Feed, "replay", replay_without_the_first_batch)
    worker = await fleet.add_worker("w0", attach=False)
    for request in (tokens(100, 101), tokens(200)):
        async with fleet.http.post(worker.tap.url + "/v1/completions", json=request) as reply:
            assert reply.status == 200
    await fleet.attach("w0", worker.tap.url)
    assert fleet.view("w0").knowledge == UNCERTAIN
    await fleet.holds(1)
    assert await hits(fleet, tokens(100, 101)) == (0, 32)
    assert RELEARN_FIELDS.items() <= worker.tap.last_body.items()
    await fleet.holds(3)
    assert await hits(fleet, tokens(100, 101)) == (32, 32)


async def test_engines_without_events_keep_their_conversations(fleet):
    for name in ("w0", "w1"):
        worker = await fleet.add_worker(name, attach=False)
        worker.tap.edits["/kv_event_sources"] = lambda _: "{}"
        await fleet.attach(name, worker.tap.url)
        assert fleet.view(name).knowledge == BLIND
    requests = [chat(new_text()) for _ in range(6)]
    for request in requests:
        await fleet.serve(**request)
    for request in requests:
        assert (await fleet.serve(**request)).cached_tokens > 200
