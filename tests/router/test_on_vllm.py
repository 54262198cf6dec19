"""The official SDK, the router, agents and two engines of the official vLLM wheel."""

import random
from dataclasses import dataclass

import pytest

from tests.support import chats
from tests.support.builtin import MODEL
from tests.support.watching import eventually
from warmroute.benchmarks.prompts import WORDS

REQUESTS = 300


@dataclass
class Heard:
    """The blocks that heartbeats have told the router of."""

    removed: int = 0


def listen(pool, heard):
    observe = pool.dispatcher.observe

    def counting(name, heartbeat):
        observe(name, heartbeat)
        heard.removed += sum(len(change.removed) for change in heartbeat.changes)

    pool.dispatcher.observe = counting


def words(rng, count):
    return "".join(rng.choices(WORDS, k=count))


@dataclass
class Session:
    """A chat with tool calls, or a growing completion."""

    options: dict
    messages: list | None = None
    prompt: str = ""
    prompt_tokens: int = 0

    @classmethod
    def new(cls, rng, model, system):
        options = {"model": model, "max_tokens": 2}
        if rng.random() < 0.2:
            options["extra_body"] = {"cache_salt": rng.choice("ab")}
        if rng.random() < 0.25:
            return cls(options, prompt=system)
        if rng.random() < 0.5:
            options["tools"] = [chats.tool(rng, "search")]
            # That would make the engine build a grammar for the reply.
            options["tools"][0]["function"].pop("strict", None)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Start."}]
        return cls(options, messages)

    def next_request(self, rng):
        # Each turn ends in new blocks, whose report shows that the turn's events have arrived.
        said = words(rng, rng.randint(40, 200))
        options = self.options | {"stream": rng.random() < 0.5}
        if self.messages is None:
            self.prompt += said
            return options | {"prompt": self.prompt}
        self.messages += chats.turn(rng, "tools" in options, most=4)
        self.messages[-1]["content"] = said
        return options | {"messages": self.messages}


@pytest.fixture
def engines(vllm_engines, tmp_path):
    """Cold engines. Both have the adapter `shared`, and only the second has `lone`."""
    loaded = [(vllm_engines[0], "shared"), (vllm_engines[1], "shared"), (vllm_engines[1], "lone")]
    for engine, name in loaded:
        engine.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path)})
    for engine in vllm_engines:
        engine.reset_cache()
        engine.post("/v1/completions", {"prompt": [1], "max_tokens": 1})  # Publishes the reset.
    yield vllm_engines
    for engine, name in loaded:
        engine.post("/v1/unload_lora_adapter", {"lora_name": name})


async def test_predicted_cached_tokens_equal_the_engines_while_they_evict(engines, fleet):
    for name, engine in zip(("v0", "v1"), engines, strict=True):
        await fleet.attach(name, engine.url)
    # A second model, with the same tokenizer and system prompts but another chat template.
    await fleet.add_worker("s0", served_names=["other"], cache_tokens=2048)
    heard = {name: Heard() for name in fleet.router.fleet.pools}
    for name, pool in fleet.router.fleet.pools.items():
        listen(pool, heard[name])

    rng = random.Random(0)
    systems = [words(rng, 200) for _ in range(2)]
    models = [MODEL] * 7 + ["shared", "shared", "lone", "other"]
    sessions = [Session.new(rng, model, rng.choice(systems)) for model in models]
    results = {model: [] for model in models}
    whole_hits = part_hits = 0
    while sum(len(results[model]) for model in results if model != "other") < REQUESTS:
        at = rng.randrange(len(models))
        model, session = models[at], sessions[at]
        served = await fleet.serve(**session.next_request(rng))
        view = fleet.router.fleet.find(model).pool.workers[served.worker]
        await eventually(lambda view=view: not view._promised)
        results[model].append(served)
        if session.prompt_tokens and model != "other":
            whole_hits += served.cached_tokens >= session.prompt_tokens - 32
            part_hits += 300 < served.cached_tokens < session.prompt_tokens - 100
        session.prompt_tokens = served.prompt_tokens
        if served.prompt_tokens > (1000 if model == "other" else 1600):
            sessions[at] = Session.new(rng, model, rng.choice(systems))

    on_vllm = results[MODEL] + results["shared"] + results["lone"]
    wrong = [served for served in on_vllm if served.predicted_tokens != served.cached_tokens]
    assert len(wrong) <= REQUESTS // 100, wrong
    assert await fleet.metric("exact_predictions_total", model=MODEL) == REQUESTS - len(wrong)
    assert all(served.predicted_tokens == served.cached_tokens for served in results["other"])

    # The caches turned over, and evictions cut into conversations that were still going on.
    assert heard[MODEL].removed > 2 * sum(engine.capacity_blocks for engine in engines)
    assert whole_hits >= 30 and part_hits > 0
    workers = {model: {served.worker for served in results[model]} for model in results}
    assert workers[MODEL] | workers["shared"] | workers["lone"] == {"v0", "v1"}
    assert (workers["lone"], workers["other"]) == ({"v1"}, {"s0"})
    assert all(any(served.cached_tokens for served in each) for each in results.values())
