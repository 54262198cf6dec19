"""The requests on which a router's own cost is measured."""

import random
import sysconfig
import time
from array import array
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.json import decode, encode

from warmroute.benchmarks.overhead_dialects import DIALECTS, Chat
from warmroute.benchmarks.stub_engine import BLOCK_SIZE, TIMED_USER, Tokenized
from warmroute.protos import digest
from warmroute.router.prompt import Tokenizer

_MESSAGE_CHARS = 2000
_ROLES = ("user", "assistant")


@dataclass(frozen=True)
class Case:
    title: str
    # The text of a conversation's first request, and its number of conversations in a round.
    chars: int
    conversations: int
    # If there are follow-up turns, only they are measured.
    follow_ups: int = 0
    follow_up_chars: int = 1000
    streams: bool = True
    # If there are several, the conversations run side by side and the cost is per chunk.
    output_tokens: int = 1

    @property
    def per_chunk(self) -> bool:
        return self.output_tokens > 1


CASES = {
    "1k-whole": Case("1 KB unseen, not streamed", 1000, 300, streams=False),
    "1k": Case("1 KB unseen", 1000, 300),
    "1k-follow-up": Case("1 KB follow-up", 500, 150, follow_ups=1, follow_up_chars=400),
    "32k": Case("32 KB unseen", 32_000, 60),
    "32k-follow-up": Case("32 KB follow-up", 27_500, 20, follow_ups=8),
    "400k": Case("400 KB unseen", 391_500, 8),
    "400k-follow-up": Case("400 KB follow-up", 391_500, 3, follow_ups=16),
    "chunk": Case("Streamed chunk", 200, 100, output_tokens=100),
}


class Post(NamedTuple):
    path: str
    body: bytes


class ChatWriter:
    """Writes chats out of the standard library's source. Unlike text from a word list, it has the
    escapes and rare words that parsers and tokenizers meet in use."""

    def __init__(self, model: str, chat_template: str | None) -> None:
        # The last round's, for the stub engines.
        self.prompts: dict[int, Tokenized] = {}
        # The CPU time that the tokenizer alone takes over what is new in one of its requests.
        self.tokenize_s = 0.0
        self.model = model
        self._tokenizer = Tokenizer.load(model, chat_template)
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._text = "".join(file.read_text(encoding="utf-8") for file in files)
        self._random = random.Random(0)
        self._numbers = count()

    def round(self, case: Case, dialect: str = "chat") -> tuple[list[Post], list[Post]]:
        """New conversations: the requests to send first, and those to measure."""
        self.prompts.clear()
        self.tokenize_s = 0.0
        chats = [self._opening(case.chars) for _ in range(case.conversations)]
        first = [self._post(chat, case, dialect) for chat in chats]
        later = []
        if case.follow_ups:
            self.tokenize_s = 0.0
        for chat in chats * case.follow_ups:
            chat += [
                self._message("assistant", case.follow_up_chars // 5),
                self._message("user", case.follow_up_chars * 4 // 5),
            ]
            later.append(self._post(chat, case, dialect))
        self.tokenize_s /= len(later or first)
        return (first, later) if later else ([], first)

    def timed_stream(self, chunks: int) -> Post:
        """A short chat, added to the last round, whose chunks say when they were written."""
        case = Case("", chars=200, conversations=1, output_tokens=chunks)
        path, body = self._post(self._opening(case.chars), case, "chat")
        return Post(path, encode(decode(body) | {"user": TIMED_USER}))

    def _opening(self, chars: int) -> list[dict[str, str]]:
        messages = chars // _MESSAGE_CHARS | 1  # Odd, so that the user speaks last.
        return [self._message(_ROLES[at % 2], chars // messages) for at in range(messages)]

    def _message(self, role: str, chars: int) -> dict[str, str]:
        at = self._random.randrange(len(self._text) - chars)
        content = f"{next(self._numbers)} {self._text[at : at + chars]}"
        started_s = time.thread_time()
        self._tokenizer.encoder.encode([content])
        self.tokenize_s += time.thread_time() - started_s
        return {"role": role, "content": content}

    def _post(self, messages: list[dict[str, str]], case: Case, dialect: str) -> Post:
        seed = next(self._numbers)
        tokens = array(digest.TOKEN_TYPECODE, self._tokenizer.chat_tokens({"messages": messages}))
        self.prompts[seed] = Tokenized(tokens, digest.chain(0, tokens, BLOCK_SIZE))
        chat = Chat(self.model, messages, case.streams, case.output_tokens, seed)
        path, body = DIALECTS[dialect](chat)
        return Post(path, encode(body))
