"""Tokens compared with those of vLLM's own renderer."""

import random
import re
from importlib.metadata import distribution

import jinja2.sandbox
import pytest

from tests.support import chats
from tests.support.model_folders import FAMILIES
from tests.support.vllm import trl_template
from warmroute.protos.digest import chain
from warmroute.router.prompt import Tokenizer
from warmroute.router.prompt.content_format import takes_parts
from warmroute.router.prompt.model_files import ModelFiles
from warmroute.router.prompt.sandbox import SANDBOX
from warmroute.router.prompt.template import ChatSettings

# fmt: off
TEMPLATES = [
    "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "qwen3_training",
    "deepseekv3", "deepseek_r1_distill", "gemma3", "gemma4", "mistral_nemo", "mistral_medium_3_5",
    "glm4moe", "glm5", "phi4_mini", "cohere2", "nemotron_3_nano", "olmo3_instruct", "smollm3",
]
# fmt: on


async def compare_chats(tokenizer, vllm, seed, count):
    rng = random.Random(seed)
    served = 0
    for _ in range(count):
        body = chats.chat(rng)
        if expected := await vllm.tokens(body):
            tokens = tokenizer.chat_tokens(body, vllm.context_tokens)
            assert tokenizer.decode(tokens) == tokenizer.decode(expected), body
            assert tokens == expected, body
            served += 1
    assert served > count / 5


@pytest.mark.parametrize("name", TEMPLATES)
async def test_generated_chats_under_each_template(name, folder_of, vllm_of):
    template = trl_template(name)
    vllm_of("smollm2").configure(chat_template=template)
    tokenizer = Tokenizer.load(folder_of("smollm2"), template)
    await compare_chats(tokenizer, vllm_of("smollm2"), seed=name, count=60)


@pytest.mark.parametrize("form", ["string", "openai"])
async def test_a_template_that_prints_all_it_is_given_under_engine_settings(
    form, folder_of, vllm_of
):
    names = "messages, tools, documents, add_generation_prompt, bos_token, enable_thinking"
    settings = {
        "chat_template": "{{ [" + names + ", reasoning_effort] }}{{ messages[-1].content }}",
        "chat_template_content_format": form,
        "default_chat_template_kwargs": {"enable_thinking": "default", "reasoning_effort": "mid"},
        "reasoning_effort_map": {"low": "none"},
        "exclude_tools_when_tool_choice_none": True,
    }
    vllm_of("smollm2").configure(**settings)
    files = ModelFiles.load(folder_of("smollm2"))
    tokenizer = Tokenizer(files, files.specs[0], ChatSettings(**settings))
    await compare_chats(tokenizer, vllm_of("smollm2"), seed=form, count=150)


def test_content_format_is_detected_as_vllm_does_for_every_template():
    from vllm.renderers.hf import _detect_content_format

    folder = distribution("trl").locate_file("trl/chat_templates")
    names = [
        path.stem
        for path in folder.glob("*.jinja")
        if not re.search(r"_(training|v\d+)$", path.stem)
    ]
    found = set()
    for name in names:
        source = trl_template(name)
        expected = _detect_content_format(source, default="string")
        assert takes_parts(SANDBOX.parse(source)) == (expected == "openai"), name
        found.add(expected)
    assert found == {"openai", "string"}


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_kind_of_tokenizer(family, folder_of, vllm_of, open_reader):
    vllm = vllm_of(family)
    vllm.configure()
    await compare_chats(Tokenizer.load(folder_of(family)), vllm, seed=family, count=40)
    read = await open_reader(source=folder_of(family), context_tokens=vllm.context_tokens)
    rng = random.Random(family)
    for _ in range(80):
        text = "a" + chats.text(rng, 40)
        tokens = [rng.randrange(100) for _ in range(rng.randint(1, 50))]
        body = {
            "prompt": rng.choice([text, text, [text, "b"], tokens, [tokens, [5]]]),
            "add_special_tokens": rng.random() < 0.7,
            "truncate_prompt_tokens": rng.choice([None, None, -1, 7]),
            "truncation_side": rng.choice([None, "left", "right"]),
        }
        expected = await vllm.tokens(body)
        assert list((await read(body, sizes=[1])).digests[1]) == chain(1, expected, 1), body


@pytest.mark.parametrize("more", [{}, {"max_tokens": 0}, {"max_tokens": None}])
@pytest.mark.parametrize("kind", ["chat", "completion"])
async def test_truncation_to_the_context(kind, more, vllm_of, open_reader):
    vllm = vllm_of("smollm2")
    vllm.configure()
    text = " ".join(map(str, range(2000)))
    body = (
        {"prompt": text}
        if kind == "completion"
        else {"messages": [{"role": "user", "content": text}]}
    )
    body |= {"truncate_prompt_tokens": -1, **more}
    read = await open_reader(context_tokens=vllm.context_tokens)
    assert list((await read(body, sizes=[1])).digests[1]) == chain(1, await vllm.tokens(body), 1)


@pytest.mark.parametrize(
    "source",
    [
        "{{ message.__class__.__mro__ }}",
        "{{ message.update(role='x') }}",
        "{{ message['pop']('role') }}",
        "{{ '{0.__class__.__mro__}'.format(message) }}",
        "{{ message.role.strip.__self__.__class__() }}",
        "{% set ns = namespace() %}{{ ns.__class__.__mro__ }}",
        "{% for x in [1] %}{{ loop._iterator.__class__() }}{% endfor %}",
    ],
)
def test_the_sandbox_shortcuts_let_nothing_unsafe_through(source):
    message = {"role": "user"}
    with pytest.raises(jinja2.exceptions.SecurityError):
        SANDBOX.from_string(source).render(message=message)
    assert message == {"role": "user"}


@pytest.mark.parametrize(
    "source",
    [
        "{% for x in xs %}{{ loop.first }}{{ loop.last }}{{ loop.index }}{{ loop.index0 }}"
        "{{ loop.length }}{% endfor %}",
        "{% for x in xs if x != 'b' %}{{ loop.last }}{{ loop.length }}{% endfor %}",
        "{% for x in xs %}{% for y in x %}{{ loop.index }}{% endfor %}{{ loop.last }}{% endfor %}",
        "{% for x in [] %}{{ loop.first }}{% else %}none{% endfor %}",
        "{% for x in xs %}{{ loop.previtem }}{{ loop.revindex }}{{ loop.first }}{% endfor %}",
        "{% for x in xs %}{{ loop['nextitem'] }}{{ loop.cycle(1, 2) }}{% endfor %}",
        "{% for x in xs recursive %}{{ loop.index }}{% endfor %}",
        "{{ {'first': 1}.first }}{{ xs.length }}",
        "{{ '<' + xs[0] + xs[1] + (xs[2] + '>' + '>') }}{{ 1 + 2 + xs|length }}{{ xs + xs + xs }}",
        "{{ '<' + xs[0]|safe + '>' }}",
        "{% autoescape true %}{% set a %}<{% endset %}{{ '<' + a + '>' }}{% endautoescape %}",
        "{{ 'a' + xs|length + 'b' }}",
        "{{ 'a' + unknown + 'b' }}",
    ],
)
def test_the_sandbox_shortcuts_change_no_result(source):
    def result(environment):
        try:
            return environment.from_string(source).render(xs=["a<", "b", "c"])
        except (TypeError, jinja2.UndefinedError):
            return None

    assert result(SANDBOX) == result(jinja2.sandbox.ImmutableSandboxedEnvironment())
