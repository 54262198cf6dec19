"""Model folders with the tokenizer pipelines of the main families, made from small parts."""

import json
import random
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.support import chats
from tests.support.vllm import MODEL

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TURN_TOKENS = ["<|im_start|>", "<|im_end|>"]
FAMILIES = ["smollm2", "llama3", "qwen", "llama2", "gemma", "phi3", "unigram"]


def model_folder(family, folder):
    """Fills `folder` with SmolLM2's configuration and template, and a `family` tokenizer."""
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json"]))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    if family == "smollm2":
        return str(folder)
    if family in ("llama3", "qwen"):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        words = Regex(WORDS % ("{1,3}" if family == "llama3" else ""))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(words, "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        if family == "qwen":
            tokenizer.normalizer = normalizers.NFC()
    else:
        tokenizer = _sentencepiece(family)
    if family != "qwen":
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A <|im_end|>" if family == "unigram" else "<|im_start|> $A",
            special_tokens=[(token, tokenizer.token_to_id(token)) for token in TURN_TOKENS],
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    classes = {"llama2": "LlamaTokenizer", "qwen": "Qwen2Tokenizer"}
    config = {
        "tokenizer_class": classes.get(family, "PreTrainedTokenizerFast"),
        "chat_template": json.loads((source / "tokenizer_config.json").read_text())[
            "chat_template"
        ],
        **dict(zip(("bos_token", "eos_token"), TURN_TOKENS, strict=True)),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def _sentencepiece(family):
    rng = random.Random(0)
    corpus = [chats.text(rng, 6) for _ in range(400)] + ["user assistant system"]
    if family == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(
            vocab_size=200, unk_token="<unk>", special_tokens=["<unk>"]
        )
        tokenizer.train_from_iterator(corpus, trainer)
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True, unk_token="<unk>"))
        steps = [normalizers.Replace(" ", "▁")]
        if family != "gemma":
            steps.insert(0, normalizers.Prepend("▁"))
        tokenizer.normalizer = normalizers.Sequence(steps)
        fallback = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=fallback)
        tokenizer.train_from_iterator(corpus, trainer)
        # The byte tokens belong to the vocabulary, not among the added tokens.
        spec = json.loads(tokenizer.to_str())
        tokenizer = Tokenizer.from_str(
            json.dumps(spec | {"added_tokens": spec["added_tokens"][:1]})
        )
    tokenizer.add_special_tokens(
        [AddedToken(token, normalized=False, rstrip=family == "phi3") for token in TURN_TOKENS]
    )
    return tokenizer
