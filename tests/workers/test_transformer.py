"""The torch executor against transformers' own generation."""

import asyncio

import aiohttp
import pytest
import pytest_asyncio
import torch
from transformers import AutoModelForCausalLM

from tests.support.builtin import MODEL, tokenizer
from warmroute.workers.engine.profile import Profile
from warmroute.workers.engine.server import BuiltinSettings, run_builtin
from warmroute.workers.errors import EngineError

pytestmark = pytest.mark.asyncio(loop_scope="module")

STORY = "Mara keeps bees on a hill above the harbour, and sells their honey on Fridays. " * 4
QUESTIONS = ["What does Mara sell?", "Where are the bees kept?", "When is the market?"]


@pytest.fixture(scope="module")
def one_thread():
    # Threads that spin while they wait for each other crawl on a busy machine.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def session(one_thread):
    # Prompts take several steps, and three of them do not fit the cache to their ends.
    profile = Profile(cache_tokens=176, batch_tokens=50)
    async with (
        run_builtin(BuiltinSettings("torch", MODEL, profile=profile), tokenizer()) as url,
        aiohttp.ClientSession(url, raise_for_status=True) as session,
    ):
        yield session


def chat(question):
    return {"messages": [{"role": "user", "content": STORY + question}], "max_tokens": 12}


async def ask(session, question, **sampling):
    async with session.post("/v1/chat/completions", json=chat(question) | sampling) as response:
        reply = await response.json()
    cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], cached_tokens


async def test_greedy_text_is_transformers_own_whether_cold_warm_or_crowded(session):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = []
    for question in QUESTIONS:
        prompt = tokenizer().chat_tokens(chat(question))
        output = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        expected.append(tokenizer().decode(output[0, len(prompt) :].tolist()))
    assert "honey" in expected[0]

    await session.post("/reset_prefix_cache")
    assert await ask(session, QUESTIONS[0], temperature=0) == (expected[0], 0)
    text, cached_tokens = await ask(session, QUESTIONS[0], temperature=0)
    assert (text, cached_tokens > 90) == (expected[0], True)
    await session.post("/reset_prefix_cache")
    crowd = await asyncio.gather(*(ask(session, q, temperature=0) for q in QUESTIONS))
    assert [text for text, _ in crowd] == expected


async def test_sampling_follows_its_seed_and_its_nucleus(session):
    async def sample(**sampling):
        return (await ask(session, QUESTIONS[0], max_tokens=5, **sampling))[0]

    first, again, other = [await sample(temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert first == again != other
    assert await sample(temperature=2, top_p=1e-6) == await sample(temperature=0)


async def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(EngineError, match=f"cannot load {tmp_path}"):
        async with run_builtin(BuiltinSettings("torch", str(tmp_path)), tokenizer()):
            pass
