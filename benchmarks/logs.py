"""Turns logged chat and completion requests into a workload. Their text goes no further."""

from array import array
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from xxhash import xxh3_64_hexdigest

from warmroute.benchmarks.jsonl import Row
from warmroute.benchmarks.workload import BenchError, Request, TokenCount
from warmroute.protos import digest

LOG_BLOCK_TOKENS = 64
ASSUMED_OUTPUT_TOKENS = 256

_Token = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class _Usage(msgspec.Struct):
    completion_tokens: TokenCount | None = None


class _Response(msgspec.Struct):
    usage: _Usage | None = None


class _Entry(msgspec.Struct):
    """What may stand beside a body, or around it."""

    timestamp: float | str | None = None
    body: Row | str | None = None
    request: Row | str | None = None
    response: _Response | str | None = None
    usage: _Usage | None = None


class _Body(msgspec.Struct):
    model: str | None = None
    messages: list[Row] | None = None
    tools: list[Row] | None = None
    prompt: str | list[str | _Token | list[_Token]] | None = None
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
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
        entry = msgspec.convert(row, _Entry)
        wrapped = entry.body or entry.request or row
        fields = msgspec.json.decode(wrapped, type=Row) if isinstance(wrapped, str) else wrapped
        body = msgspec.convert(fields, _Body, strict=False)
        arrival_s = self._arrival_s(entry.timestamp)
        output_tokens = self._output_tokens(entry, body)
        seed = digest.seed(body.model or "", salt=body.cache_salt)
        for tokens in self._prompts(body, fields):
            if not tokens:
                raise ValueError("the prompt is empty")
            blocks = digest.chain(seed, tokens, self.block_tokens)
            if tail := len(tokens) % self.block_tokens:
                blocks += digest.chain(blocks[-1] if blocks else seed, tokens[-tail:], tail)
            self.requests.append(Request(len(tokens), output_tokens, array("Q", blocks), arrival_s))

    def _prompts(self, body: _Body, fields: Row) -> Iterator[Sequence[int]]:
        tokenizer = self._tokenizer
        if body.messages:
            yield tokenizer.chat_tokens(fields) if tokenizer else self._estimate(_chat_text(body))
        elif body.prompt:
            single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
            batch = [body.prompt] if single else body.prompt
            for prompt in msgspec.convert(batch, list[str | list[_Token]]):
                if isinstance(prompt, str):
                    yield tokenizer.text_tokens(prompt) if tokenizer else self._estimate(prompt)
                else:
                    yield prompt
        else:
            raise ValueError(
                "expected a request body with `messages` or `prompt`, bare or under `body` or "
                "`request`; or else a trace, whose rows all have `input_length` and `hash_ids`"
            )

    def _estimate(self, text: str) -> Sequence[int]:
        """Every four bytes stand for a token, so equal text still gives equal blocks."""
        self.notes["Tokens are estimated at 4 bytes each; give --model to count them."] = None
        data = text.encode()
        return array(digest.TOKEN_TYPECODE, data + bytes(-len(data) % 4))

    def _output_tokens(self, entry: _Entry, body: _Body) -> int:
        usage = entry.response.usage if isinstance(entry.response, _Response) else entry.usage
        if usage and usage.completion_tokens is not None:
            return max(1, usage.completion_tokens)
        self.notes[
            "Where no usage is logged, output is taken to be `max_tokens`, "
            f"or else {ASSUMED_OUTPUT_TOKENS} tokens."
        ] = None
        return body.max_completion_tokens or body.max_tokens or ASSUMED_OUTPUT_TOKENS

    def _arrival_s(self, timestamp: float | str | None) -> float:
        if self._timed is None:
            self._timed = timestamp is not None
        if self._timed != (timestamp is not None):
            raise ValueError("either every row has a `timestamp`, or none has")
        if timestamp is None:
            self.notes["The log has no `timestamp`: requests arrive 1 s apart at speed 1."] = None
            return float(len(self.requests))
        try:
            number = float(timestamp)
        except ValueError:
            return _iso_s(str(timestamp))
        # Unix times since 2001, whose size tells their unit.
        for per_second in (1, 1e3, 1e6, 1e9):
            if 1e9 <= number / per_second < 1e10:
                return number / per_second
        if not 0 <= number < 1e9:
            raise ValueError(f"`timestamp` {timestamp} is not a time")
        self.notes["Timestamps too small for Unix times are read as milliseconds."] = None
        return number / 1000


def _iso_s(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(
            f"`timestamp` {text[:40]!r} is neither a Unix time nor like 2026-01-31T09:30:00Z"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _chat_text(body: _Body) -> str:
    """Roughly what a chat template would make: tools first, then each message in turn."""
    pieces: list[Any] = [body.tools]
    for message in body.messages or ():
        content = message.get("content")
        pieces.append(message.get("role"))
        pieces += map(_part_text, content) if isinstance(content, list) else [content]
        pieces.append(message.get("tool_calls"))
    return "\n".join(
        piece if isinstance(piece, str) else msgspec.json.encode(piece).decode()
        for piece in pieces
        if piece
    )


def _part_text(part: Any) -> Any:
    if isinstance(part, dict) and "text" in part:
        return part["text"]
    # The bytes of an image say nothing of its tokens, but two images must still differ.
    return xxh3_64_hexdigest(msgspec.json.encode(part))
