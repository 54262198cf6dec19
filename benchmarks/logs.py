"""Turns logged requests into a workload. Their text goes no further."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from warmroute.benchmarks.jsonl import Row
from warmroute.benchmarks.workload import BenchError, Request, TokenCount
from warmroute.protos import digest
from warmroute.router.explain.entries import Entry, find_entry, read_time
from warmroute.router.explain.pieces import MEDIA_FILLING, read_prompts

LOG_BLOCK_TOKENS = 64
ASSUMED_OUTPUT_TOKENS = 256

_Token = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class _Limits(msgspec.Struct):
    """Each API's name for the longest output, in order of preference."""

    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    max_output_tokens: TokenCount | None = None
    maxOutputTokens: TokenCount | None = None


class _Body(msgspec.Struct):
    messages: list[Row] | None = None
    prompt: str | list[str | _Token | list[_Token]] | None = None
    cache_salt: str | None = None


class LogReader:
    def __init__(self, block_tokens: int | None, model: str | None) -> None:
        self.block_tokens = block_tokens or LOG_BLOCK_TOKENS
        self.requests: list[Request] = []
        # An ordered set.
        self.notes: dict[str, None] = {}
        self._timed: bool | None = None
        self._tokenizer = None
        if model is not None:
            # Only a log needs the tokenizer's libraries, which are slow to import.
            from warmroute.router.prompt import Tokenizer

            try:
                self._tokenizer = Tokenizer.load(model)
            except (OSError, ValueError) as error:
                raise BenchError(f"Cannot load the tokenizer of {model}: {error}") from error

    def take(self, row: Row) -> None:
        if (entry := find_entry(row)) is None:
            raise ValueError(
                "expected a request body with `messages`, `prompt`, `input` or `contents`, bare or "
                "under `body` or `request`; or else a trace, whose rows all have `input_length` "
                "and `hash_ids`"
            )
        body = msgspec.convert(entry.body, _Body, strict=False)
        arrival_s = self._arrival_s(entry)
        output_tokens = self._output_tokens(entry)
        seed = digest.seed(entry.model, salt=body.cache_salt)
        for tokens in self._prompts(body, entry.body):
            if not tokens:
                raise ValueError("the prompt is empty")
            blocks = digest.chain(seed, tokens, self.block_tokens)
            if tail := len(tokens) % self.block_tokens:
                blocks += digest.chain(blocks[-1] if blocks else seed, tokens[-tail:], tail)
            self.requests.append(Request(len(tokens), output_tokens, array("Q", blocks), arrival_s))

    def _prompts(self, body: _Body, fields: Row) -> Iterator[Sequence[int]]:
        tokenizer = self._tokenizer
        if tokenizer and body.messages and "system" not in fields:
            yield tokenizer.chat_tokens(fields)
        elif body.prompt and not body.messages:
            single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
            batch = [body.prompt] if single else body.prompt
            for prompt in msgspec.convert(batch, list[str | list[_Token]]):
                if isinstance(prompt, str):
                    yield (
                        tokenizer.text_tokens(prompt)
                        if tokenizer
                        else self._estimate(prompt.encode())
                    )
                else:
                    yield prompt
        else:
            # An image still differs from another, but takes no room.
            pieces = read_prompts(fields)[0].pieces
            yield self._estimate(b"".join(piece.removesuffix(MEDIA_FILLING) for piece in pieces))

    def _estimate(self, data: bytes) -> Sequence[int]:
        """Every four bytes stand for a token, so equal text still gives equal blocks."""
        advice = (
            "only OpenAI's chats are counted" if self._tokenizer else "give --model to count them"
        )
        self.notes[f"Tokens are estimated at 4 bytes each; {advice}."] = None
        return array(digest.TOKEN_TYPECODE, data + bytes(-len(data) % 4))

    def _output_tokens(self, entry: Entry) -> int:
        if entry.usage.output_tokens is not None:
            tokens: int = msgspec.convert(entry.usage.output_tokens, TokenCount)
            return max(1, tokens)
        self.notes[
            "Where no usage is logged, output is taken to be the request's limit, "
            f"or else {ASSUMED_OUTPUT_TOKENS} tokens."
        ] = None
        body = entry.body
        settings = body.get("generationConfig") or body.get("generation_config") or body
        limits = msgspec.structs.astuple(msgspec.convert(settings, _Limits, strict=False))
        return next(filter(None, limits), ASSUMED_OUTPUT_TOKENS)

    def _arrival_s(self, entry: Entry) -> float:
        if self._timed is None:
            self._timed = entry.time is not None
        if self._timed != (entry.time is not None):
            raise ValueError("either every row has a `timestamp`, or none has")
        if entry.time is None:
            self.notes["The log has no `timestamp`: requests arrive 1 s apart at speed 1."] = None
            return float(len(self.requests))
        number, is_unix = read_time(entry)
        if is_unix:
            return number
        self.notes["Timestamps too small for Unix times are read as milliseconds."] = None
        return number / 1000
