import copy
import random

import msgspec
import pytest
import tokenizers

from tests.support import chats
from tests.support.model_folders import FAMILIES
from tests.support.vllm import MODEL
from warmroute.router.prompt import Tokenizer
from warmroute.router.prompt.encoder import HARD_TEXT, Encoder
from warmroute.router.prompt.model_files import ModelFiles


def hard_texts():
    rng = random.Random(0)
    texts = [chats.text(rng, 60) for _ in range(300)]
    runs = [unit * 20_000 for unit in (" ", "\n", " \n", "a", "1", "=", "日", "\u0301")]
    # Every assigned plane, each character beside a letter, a digit and a space.
    points = [*range(0xD800), *range(0xE000, 0x34000, 3), *range(0xE0000, 0xE0200)]
    characters = [
        "".join(f"a{chr(point)}1 {chr(point)}'s" for point in points[at : at + 500])
        for at in range(0, len(points), 500)
    ]
    return [*texts, *runs, *characters, "", "".join(texts) * 4]


@pytest.mark.parametrize("family", ["smollm2", "llama3", "qwen", "gemma"])
def test_fastokens_equals_tokenizers_on_hard_text(family, folder_of):
    spec = ModelFiles.load(folder_of(family)).specs[0]
    encoder = Encoder(spec)
    reference = tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())
    texts = hard_texts()
    assert encoder.fast
    expected = reference.encode_batch_fast(texts, add_special_tokens=False)
    differing = [
        ascii(text[:20])
        for text, each in zip(texts, expected, strict=True)
        if list(encoder.encode([text])[0]) != each.ids
    ]
    assert not differing


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_before_the_marker_changes_no_token(family, folder_of):
    rng = random.Random(family)
    for spec in ModelFiles.load(folder_of(family)).specs:
        encoder = Encoder(spec)
        marker = encoder.marker("<|im_start|>a<|im_end|><|im_start|>")
        assert marker == "<|im_start|>"
        for _ in range(300):
            pieces = [chats.text(rng), marker + chats.text(rng)]
            assert encoder.encode(pieces)[0] == encoder.encode(["".join(pieces)])[0], pieces


@pytest.mark.parametrize(
    "change",
    [{"lstrip": True}, {"single_word": True}, {"normalized": True}, "a<|", "a<|im_start|>b"],
)
def test_a_token_whose_match_depends_on_its_left_is_no_marker(change, folder_of):
    spec = copy.deepcopy(ModelFiles.load(folder_of("llama2")).specs[-1])
    token = next(each for each in spec["added_tokens"] if each["content"] == "<|im_start|>")
    if isinstance(change, str):
        spec["added_tokens"].append(
            token | {"id": spec["added_tokens"][-1]["id"] + 1, "content": change}
        )
    else:
        token |= change
    assert Encoder(spec).marker("<|im_start|>") is None


def test_a_hub_model_round_trips_text():
    tokenizer = Tokenizer.load(MODEL)
    tokens = tokenizer.text_tokens(HARD_TEXT + "<|im_end|>")
    assert tokenizer.decode(tokens) == HARD_TEXT
    assert tokenizer.eos_tokens == {tokens[-1]}
    assert tokenizer.vocabulary_size == 49152


def test_load_errors_name_their_cause(tmp_path, folder_of):
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        Tokenizer.load(str(tmp_path))
    with pytest.raises(ValueError, match="chat template, line 2"):
        Tokenizer.load(folder_of("smollm2"), "a\n{% if %}")
