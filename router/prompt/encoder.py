"""Text to tokens, and the places where text can be cut without changing them."""

import logging
from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import fastokens
import msgspec
import tokenizers

from warmroute.protos.digest import TOKEN_TYPECODE
from warmroute.router.prompt.model_files import Spec

logger = logging.getLogger(__name__)

# Text on which tokenizers that are nearly the same tend to differ.
HARD_TEXT = (
    " It's  12345.678, I'LL say\t\tnai\u0308ve café\u00a0ǅ ﬁn\r\n\r\n    x_1 = {'a':   90};\n\n\n"
    "日本語のテキスト ٣٤٥ Привет नमस्ते 👩‍👩‍👧 camelCaseHTTPServer //path\n  7 "
)
_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class Encoder:
    """Runs fastokens where it supports the pipeline, and the slower `tokenizers` elsewhere.

    Both release the GIL while they work.
    """

    def __init__(self, spec: Spec) -> None:
        self._backend = tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocabulary_size = max(vocabulary.values()) + 1
        self.longest_token_chars = max(map(len, vocabulary))
        self._added: list[dict[str, Any]] = spec["added_tokens"]
        self._normalizes = spec["normalizer"] not in (None, {"type": "Sequence", "normalizers": []})
        # What `add_special_tokens` puts before and after the text.
        sample = self._backend.encode("a")
        text_at = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self.opening: list[int] = sample.ids[: text_at[0]]
        self.closing: list[int] = sample.ids[text_at[-1] + 1 :]
        self._fast: fastokens.Tokenizer | None = None
        self._adopt_fastokens(spec)

    def encode(self, texts: list[str]) -> tuple["array[int]", Sequence[int]]:
        """The texts' tokens end to end, and how many there are up to the end of each."""
        if self._fast:
            tokens, ends = array(TOKEN_TYPECODE), []
            # One by one: a batch wakes its threads, which adds a quarter to the CPU time.
            for text in texts:
                # Its regex engine takes this character for a space, which Unicode no longer does.
                if "\u180e" in text:
                    break
                try:
                    tokens.frombytes(self._fast.encode_batch_flat([text])[0])
                except ValueError:  # A byte that the vocabulary lacks, or an exhausted regex.
                    break
                ends.append(len(tokens))
            else:
                return tokens, ends
        batch = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        tokens = array(TOKEN_TYPECODE, chain.from_iterable(each.ids for each in batch))
        return tokens, list(accumulate(map(len, batch)))

    @property
    def fast(self) -> bool:
        return self._fast is not None

    def decode(self, tokens: Sequence[int], skips_special: bool = True) -> str:
        text: str = self._backend.decode(list(tokens), skip_special_tokens=skips_special)
        return text

    def token_id(self, token: str) -> int | None:
        number: int | None = self._backend.token_to_id(token)
        return number

    def marker(self, sample: str) -> str | None:
        """The added token most frequent in `sample` among those that text can be cut before."""
        present = [token for token in self._added if token["content"] in sample]
        safe = [token["content"] for token in present if self._always_starts_a_token(token)]
        return max(safe, key=lambda text: (sample.count(text), sample.rfind(text)), default=None)

    def _always_starts_a_token(self, token: dict[str, Any]) -> bool:
        # Added tokens are found first, and the text between them is encoded piece by piece. So a
        # cut changes nothing if the token is found wherever its text stands, takes nothing from
        # its left, and does not change whether a token on its left is found.
        text = token["content"]
        if token["lstrip"] or token["single_word"] or (token["normalized"] and self._normalizes):
            return False
        if text[0].isspace() or text[0].isalnum() or text[0] == "_":
            return False
        starts = tuple(text[:length] for length in range(1, len(text)))
        others = [other["content"] for other in self._added]
        return not any(
            other.endswith(starts) or (text in other and other != text) for other in others
        )

    def _adopt_fastokens(self, spec: Spec) -> None:
        texts = [HARD_TEXT, *(f"a {each['content']} b{each['content']}" for each in self._added)]
        expected, _ = self.encode(texts)
        try:
            fast = fastokens.Tokenizer.from_json_str(msgspec.json.encode(_split(spec)).decode())
            agrees = fast.encode_batch_flat(texts)[0] == expected.tobytes()
        except ValueError:
            agrees = False
        if agrees:
            self._fast = fast
        else:
            logger.info("fastokens does not support this tokenizer, so new text is read slower")


def _split(spec: Spec) -> Spec:
    """The same pipeline with ByteLevel's own regex as a stage, which fastokens runs 4x faster."""
    stage = spec["pre_tokenizer"] or {}
    if stage.get("type") != "ByteLevel" or stage["add_prefix_space"]:
        return spec
    if not stage.get("use_regex", True):
        return spec
    pattern = {"Regex": _BYTE_LEVEL_WORDS}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    stages = [split, stage | {"use_regex": False}]
    return spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}}
