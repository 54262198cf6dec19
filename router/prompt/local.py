"""Reads a request without the engine, in two steps: to text, then to digests.

Either step raises `Slow` if `hurried` and the work is more than the event loop should do.
"""

from array import array
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.protos.digest import TOKEN_TYPECODE
from warmroute.router.prompt import request
from warmroute.router.prompt.content import Content
from warmroute.router.prompt.conversations import HURRIED_NEW_BYTES, Conversations
from warmroute.router.prompt.digester import Digested, Digester
from warmroute.router.prompt.markers import Locator
from warmroute.router.prompt.messages import MEDIA_MARK
from warmroute.router.prompt.probes import TURNS, keeps_late_system
from warmroute.router.prompt.prompt import Fields, Kind, Marker, NotLocal, PromptError, Shape, Slow
from warmroute.router.prompt.request import HURRIED_BYTES, ChatOptions, CompletionOptions
from warmroute.router.prompt.tokenizer import Tokenizer, truncate, truncation_limit

CONVERSATION_BYTES = 128 << 20
DIGEST_BYTES = 64 << 20
_HURRIED_TOKENS = 16_384
_HURRIED_MESSAGES = 512
_HOME_CHARS, _HOME_TOKENS = 1024, 256
# For estimates.
_TOKEN_BYTES, _MEDIA_TOKENS = 4, 1000


class Draft(msgspec.Struct):
    home_key: int
    options: ChatOptions | CompletionOptions
    # UTF-8 text or tokens. None where only the engine can render the request.
    content: bytes | list[int] | None
    estimated_tokens: int
    media_count: int = 0
    shape: Shape | None = None
    # Where in the text each marker falls, in bytes.
    marked_bytes: Sequence[int | None] = ()


class LocalReader:
    def __init__(
        self, tokenizer: Tokenizer | None, renders_chat: bool, context_tokens: int
    ) -> None:
        self._tokenizer = tokenizer
        self._chat = tokenizer if renders_chat else None
        self._context_tokens = context_tokens
        self._conversations = Conversations(CONVERSATION_BYTES)
        self.keeps_late_system = self._chat is not None and keeps_late_system(self._chat)
        if tokenizer:
            sample = tokenizer.eos_text
            with suppress(NotLocal):
                sample = tokenizer.chat_text(TURNS)[0]
            marker = tokenizer.encoder.marker(sample)
            self._digester = Digester(tokenizer.encoder, marker, DIGEST_BYTES)

    def draft(
        self, kind: Kind, fields: Fields, seed: int, markers: Sequence[Marker], hurried: bool
    ) -> Draft:
        size_bytes = sum(map(len, fields.values()))
        if size_bytes > HURRIED_BYTES and hurried:
            raise Slow
        if kind == "completion":
            return self._draft_completion(fields, seed, size_bytes)
        if size_bytes > HURRIED_BYTES:
            for name in fields.keys() & {"messages", *ChatOptions.__struct_fields__}:
                self._limit_values(name, bytes(fields[name]))
        return self._draft_chat(fields, seed, markers, hurried)

    def digest(
        self, draft: Draft, start: Digested, hurried: bool
    ) -> tuple[Digested, list[int | None]]:
        """With the tokens that each marker covers, if they can be told."""
        content, options = draft.content, draft.options
        limit = truncation_limit(options, self._context_tokens)
        if isinstance(content, list):
            return digest_tokens(truncate(content, limit, options), start, hurried), []
        if content is None or self._tokenizer is None:
            raise NotLocal
        if hurried and len(content) > (HURRIED_BYTES if limit is None else 0):
            raise Slow
        data, special = content, options.add_special_tokens
        if draft.media_count:
            end = data.find(MEDIA_MARK.encode())
            data = (
                b"" if special or limit is not None or end < 0 else self._digester.before(data, end)
            )
            special = False
        elif limit is not None:
            tokens = self._tokenizer.prompt_tokens(data.decode(), options, self._context_tokens)
            return start.plus(tokens), []
        ends = [end for end in draft.marked_bytes if end is not None]
        done = self._digester.digest(data, start, special, self._context_tokens, ends, hurried)
        if not ends or done.token_count >= self._context_tokens:
            return done, []
        counts = self._digester.count(data, ends, start, special, hurried)
        return done, [None if end is None else counts[end] for end in draft.marked_bytes]

    def content(self, draft: Draft) -> Content | None:
        """For a draft that `digest` has taken, and that has no media."""
        if draft.options.truncate_prompt_tokens is not None:
            return None
        if isinstance(draft.content, list):
            return Content(array(TOKEN_TYPECODE, draft.content))
        assert self._tokenizer and draft.content is not None
        return Content(draft.content, self._tokenizer.encoder, draft.options.add_special_tokens)

    def _draft_chat(
        self, fields: Fields, seed: int, markers: Sequence[Marker], hurried: bool
    ) -> Draft:
        variable_bytes = len(fields.get("documents", b"")) + len(
            fields.get("chat_template_kwargs", b"")
        )
        if hurried and variable_bytes > HURRIED_NEW_BYTES:
            raise Slow
        options = request.options(ChatOptions, fields)
        options.tools = self._conversations.tools(fields, seed, hurried)
        template = self._chat and self._chat.template(options)
        data = request.required(fields, "messages")
        as_parts = bool(template and template.takes_parts)
        conversation = self._conversations.parse(data, as_parts, seed, hurried)
        if hurried and len(conversation.messages) > _HURRIED_MESSAGES:
            raise Slow
        try:
            text = template.render(conversation, options) if template else None
        except NotLocal:
            text = None
        text_bytes = len(text) if text else conversation.text_chars + len(fields.get("tools", b""))
        media_count = conversation.media_count
        estimate = 1 + text_bytes // _TOKEN_BYTES + _MEDIA_TOKENS * media_count
        draft = Draft(conversation.home_key, options, text, estimate, media_count, conversation)
        if markers and template and text and not media_count:
            locator = Locator(template, conversation, options, data, text)
            draft.marked_bytes = list(map(locator.offset, markers))
        return draft

    def _draft_completion(self, fields: Fields, seed: int, size_bytes: int) -> Draft:
        options = request.options(CompletionOptions, fields)
        if "prompt_embeds" in fields and bytes(fields["prompt_embeds"]) not in (b"null", b"[]"):
            home_key = xxh3_64_intdigest(fields["prompt_embeds"], seed)
            return Draft(home_key, options, None, _MEDIA_TOKENS, media_count=1)
        data = request.first_prompt(fields)
        if data.startswith(b"[") and size_bytes > HURRIED_BYTES:
            self._limit_values("prompt", data)
        prompt = request.text_or_tokens(data)
        is_text = isinstance(prompt, str)
        opening = prompt[: _HOME_CHARS if is_text else _HOME_TOKENS]
        home_key = xxh3_64_intdigest(msgspec.msgpack.encode(opening), seed)
        estimate = 1 + len(data) // _TOKEN_BYTES if is_text else len(prompt)
        content = prompt.encode() if isinstance(prompt, str) else prompt
        return Draft(home_key, options, content if options.suffix is None else None, estimate)

    def _limit_values(self, name: str, data: bytes) -> None:
        limit = request.value_limit(self._context_tokens)
        if request.most_values(data, limit) > limit:
            raise PromptError(
                f"This model's maximum context length is {self._context_tokens} tokens, but "
                f"`{name}` holds more than {limit} commas and brackets alone."
            )


def digest_tokens(tokens: Sequence[int], start: Digested, hurried: bool) -> Digested:
    if hurried and len(tokens) > _HURRIED_TOKENS:
        raise Slow
    return start.plus(tokens)
