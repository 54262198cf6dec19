"""The request that makes another engine go on from where a stream broke off.

The engine must see the first prompt's very tokens and then the text so far. A chat can ask for that
with `continue_final_message`, which keeps media and the parser of tool calls, but many templates
trim or rewrite an assistant's turn. So its tokens are checked, and where they differ the chat
becomes a completion on token ids.
"""

import asyncio
import re
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import decode, encode

from warmroute.router.dialects import Kind, Request
from warmroute.router.prompt import Prompt
from warmroute.router.prompt.prompt import Fields

Read = Callable[[Kind, Fields], Awaitable[Prompt]]

# OpenAI's default for a completion. A chat may fill the context.
_COMPLETION_TOKENS = 16
_LAST_WORD = re.compile(r"\s+\S*\Z")
_LONGEST_WORD_CHARS = 48
# With any of these, the text is not all that the engine had worked out or the client expects.
_NOT_PLAIN = (
    *("echo", "logprobs", "prompt_logprobs", "return_token_ids", "prompt_embeds", "suffix"),
    *("structured_outputs", "truncate_prompt_tokens", "use_beam_search"),
)
_UNSET: tuple[object, ...] = (None, False, [], {}, "")
# The fields of a chat that mean the same in a completion.
_SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "repetition_detection"}
    | {"stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "bad_words"}
    | {"skip_special_tokens", "spaces_between_special_tokens", "watermarking", "user"}
    | {"stream", "stream_options", "stream_interval"}
)


class NoSequel(Exception):
    """The stream cannot be continued rightly. The message completes "it has ..."."""


class _Format(Struct):
    type: str = "text"


class Asked(Struct):
    """What bears on a continuation in the client's request."""

    n: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool = False
    include_reasoning: bool = True
    response_format: _Format | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    continue_final_message: bool = False

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()


@dataclass(slots=True)
class Sequel:
    asked: Asked
    # None if the limit or the context leaves no room for more.
    request: Request | None
    prompt: Prompt
    # The tokens that the text so far adds to the prompt.
    said_tokens: int = 0
    # The end of that text, which the prompt leaves out and the engine is expected to write again.
    overlap: str = ""


async def plan(
    request: Request, said: str, read: Read, contexts: Sequence[int], heals: bool
) -> Sequel:
    """`contexts` are the workers' lengths. With `heals`, a word that may be cut short is left for
    the engine to write again, since a model continues poorly from the middle of a token."""
    try:
        return await _plan(request, said, read, contexts, heals)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # The first call passed them on unparsed, and an engine takes more than JSON's limits.
        raise NoSequel("fields that the router cannot read") from None


async def _plan(
    request: Request, said: str, read: Read, contexts: Sequence[int], heals: bool
) -> Sequel:
    kind, fields = request.kind or "chat", request.fields
    known = {name: decode(fields[name]) for name in Asked.__struct_fields__ if name in fields}
    asked = msgspec.convert(known, Asked, strict=False)
    if (asked.n or 1) > 1 or (kind == "completion" and _is_batch(fields)):
        raise NoSequel("several choices")
    if not said:
        return Sequel(asked, replace(request, markers=()), await read(kind, fields))
    _require_plain(asked, fields)
    given = said
    # An engine holds back as many characters as a stop string could need, whatever their tokens.
    if heals and asked.stops and (word := _LAST_WORD.search(said[-_LONGEST_WORD_CHARS:])):
        given = said[: -len(word[0])] or said
    if kind == "chat":
        kind, fields, said_tokens, given = await _continued_chat(asked, fields, given, read)
    else:
        added = await _tokens_of(given, read)
        fields = {**fields, "prompt": _raw(await _tokens(kind, fields, read) + added)}
        said_tokens = len(added)
    prompt = await read(kind, fields)
    sequel = Sequel(asked, None, prompt, said_tokens, said[len(given) :])
    limit = asked.max_tokens if asked.max_completion_tokens is None else asked.max_completion_tokens
    if limit is None and request.kind == "completion":
        limit = _COMPLETION_TOKENS
    rooms = [tokens - prompt.token_count for tokens in contexts if tokens > prompt.token_count]
    if (prompt.exact and not rooms) or (limit is not None and limit <= said_tokens):
        return sequel
    fields = {k: v for k, v in fields.items() if k not in ("max_completion_tokens", "min_tokens")}
    if limit is not None or kind == "completion":
        left = min(rooms) if limit is None else limit - said_tokens
        fields["max_tokens"] = Raw(b"%d" % (min(left, max(rooms)) if prompt.exact else left))
    if asked.min_tokens > said_tokens:
        fields["min_tokens"] = Raw(b"%d" % (asked.min_tokens - said_tokens))
    sequel.request = replace(request, kind=kind, fields=fields, markers=(), loose_max_tokens=None)
    return sequel


def _is_batch(fields: Fields) -> bool:
    prompt = decode(fields.get("prompt", b"null"))
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def _require_plain(asked: Asked, fields: Fields) -> None:
    for name in _NOT_PLAIN:
        value = decode(fields.get(name, b"null"))
        # A completion's `logprobs: 0` asks for them, and equals False.
        if value not in _UNSET or type(value) is int:
            raise NoSequel(f"`{name}`")
    if asked.response_format and asked.response_format.type != "text":
        raise NoSequel("structured output")
    if asked.tool_choice not in (None, "auto", "none"):
        raise NoSequel("a forced tool call")
    if not asked.include_reasoning:
        raise NoSequel("hidden reasoning")


async def _continued_chat(
    asked: Asked, fields: Fields, said: str, read: Read
) -> tuple[Kind, Fields, int, str]:
    """Also returns how many tokens were added, and the part of `said` that they reach."""
    messages = decode(fields["messages"])
    # Only an engine knows the tokens of media, so the template is checked without them.
    bare = [_without_media(message) for message in messages]
    before = await _tokens("chat", {**fields, "messages": _raw(bare)}, read)

    def with_reply(history: list[Any], text: str) -> Fields:
        flags = {"continue_final_message": Raw(b"true"), "add_generation_prompt": Raw(b"false")}
        return {**fields, **flags, "messages": _raw(_extended(history, text, asked))}

    async def rendered(text: str) -> "array[int] | None":
        content = (await read("chat", with_reply(bare, text))).content
        return await content.tokens() if content else None

    added = await _tokens_of(said, read)
    if await rendered(said) == before + added:
        return "chat", with_reply(messages, said), len(added), said
    if bare == messages and not (asked.tools and asked.tool_choice != "none"):
        sampling = {name: value for name, value in fields.items() if name in _SAMPLING_FIELDS}
        return "completion", sampling | {"prompt": _raw(before + added)}, len(added), said
    # The next best is the same text in other tokens, or without the space around the reply.
    for text, reached in ((said, said), (said.strip(), said.rstrip())):
        tokens = await rendered(text)
        if tokens and await _spell_alike(tokens, before + await _tokens_of(text, read), read):
            return "chat", with_reply(messages, text), len(tokens) - len(before), reached
    raise NoSequel("tools or media, and a chat template that rewrites the reply so far")


def _without_media(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = [part for part in parts if isinstance(part, str) or part.get("type") == "text"]
    return message | {"content": texts}


def _extended(messages: list[Any], text: str, asked: Asked) -> list[Any]:
    if not asked.continue_final_message:
        return [*messages, {"role": "assistant", "content": text}]
    content = messages[-1].get("content") or ""
    if isinstance(content, str):
        content += text
    elif isinstance(last := content[-1], str):
        content = [*content[:-1], last + text]
    else:
        content = [*content[:-1], last | {"text": last.get("text", "") + text}]
    return [*messages[:-1], messages[-1] | {"content": content}]


async def _tokens(kind: Kind, fields: Fields, read: Read) -> "array[int]":
    content = (await read(kind, fields)).content
    if content is None:
        raise NoSequel("a prompt whose tokens the router does not know")
    return await content.tokens()


async def _tokens_of(text: str, read: Read) -> "array[int]":
    """As they would be after other text: some tokenizers put a space before what comes first."""
    anchor = "\n" if text[:1].isnumeric() else "0"
    head, whole = [
        await _tokens("completion", {"prompt": _raw(each), "add_special_tokens": _raw(False)}, read)
        for each in (anchor, anchor + text)
    ]
    if whole[: len(head)] != head:
        raise NoSequel("text whose tokens the router cannot tell")
    return whole[len(head) :]


async def _spell_alike(one: "array[int]", other: "array[int]", read: Read) -> bool:
    content = (await read("completion", {"prompt": _raw("0")})).content
    if one == other or not (content and content.encoder):
        return one == other
    spell = partial(content.encoder.decode, skips_special=False)
    return await asyncio.to_thread(lambda: spell(one) == spell(other))


def _raw(value: Any) -> Raw:
    return Raw(encode(value.tolist() if isinstance(value, array) else value))
