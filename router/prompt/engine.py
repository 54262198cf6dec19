"""Asks an engine for a request's tokens."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import msgspec
from msgspec import Struct

from warmroute.router.prompt.prompt import Fields, Kind, PromptError
from warmroute.router.prompt.request import ChatOptions, CompletionOptions
from warmroute.router.prompt.template import ChatSettings

_TIMEOUT = aiohttp.ClientTimeout(total=30)
_RENDER_PATHS = {"chat": "/v1/chat/completions/render", "completion": "/v1/completions/render"}
_NO_ROUTE = (404, 405, 501)
# Only fields that can shape a prompt are sent, so none of a client's engine controls is.
_SENT_FIELDS = frozenset(
    {*ChatOptions.__struct_fields__, *CompletionOptions.__struct_fields__}
    | {"messages", "prompt", "prompt_embeds", "response_format", "parallel_tool_calls"}
    | {"media_io_kwargs", "mm_processor_kwargs"}
)


class NoAnswer(Exception):
    """The engine could not be reached, or failed. It may answer later."""


class Engine(NamedTuple):
    url: str
    # Empty if it wants none.
    api_key: str


@dataclass(frozen=True, slots=True)
class Rendered:
    tokens: list[int]
    # How many come before the first media.
    known_tokens: int
    exact: bool


class _Placeholder(Struct):
    offset: int


class _Features(Struct):
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _RenderReply(Struct):
    token_ids: list[int]
    features: _Features | None = None


class _TokenizeReply(Struct):
    tokens: list[int]


class _Error(Struct):
    message: str


class _ErrorReply(Struct):
    error: _Error


class _Manifest(Struct):
    flags: ChatSettings


class Fingerprint(Struct):
    render_fingerprint: str
    manifest: _Manifest

    @property
    def uses_templates(self) -> bool:
        """False for Harmony, Mistral's own tokenizers, and others that vLLM renders in code."""
        return ";renderer=hf;" in self.render_fingerprint


class EngineRenderer:
    def __init__(self, session: aiohttp.ClientSession, model: str) -> None:
        self._session = session
        self._model = model

    async def fingerprint(self, engine: Engine) -> Fingerprint | None:
        """How the engine was told to render, if it says."""
        status, data = await self._call("GET", engine, "/inference/v1/render_fingerprint")
        try:
            return msgspec.json.decode(data, type=Fingerprint) if status == 200 else None
        except ValueError:
            return None

    async def render(
        self, engine: Engine, kind: Kind, fields: Fields, media: bool
    ) -> Rendered | None:
        """None if the engine offers no way to ask. Raises PromptError if it refuses the request."""
        sent = {name: value for name, value in fields.items() if name in _SENT_FIELDS}
        body = msgspec.json.encode(sent | {"model": self._model, "mm_payload": "none"})
        status, data = await self._call("POST", engine, _RENDER_PATHS[kind], body)
        if status in _NO_ROUTE:
            return await self._tokenize(engine, body, media)
        if status != 200:
            refusal = _decode(data, _ErrorReply)
            raise PromptError(refusal.error.message) if status == 400 else NoAnswer(status)
        reply = _decode(data, _RenderReply | list[_RenderReply])
        first = reply[0] if isinstance(reply, list) else reply
        groups = first.features.mm_placeholders.values() if first.features else ()
        offsets = [placeholder.offset for group in groups for placeholder in group]
        known = min(offsets, default=0 if media else len(first.token_ids))
        return Rendered(first.token_ids, known, exact=True)

    async def _tokenize(self, engine: Engine, body: bytes, media: bool) -> Rendered | None:
        # This route ignores truncation and `reasoning_content`, does not say where media stand, and
        # refuses some requests that the engine would serve.
        status, data = await self._call("POST", engine, "/tokenize", body)
        if status != 200:
            return None
        tokens = _decode(data, _TokenizeReply).tokens
        return Rendered(tokens, 0 if media else len(tokens), exact=False)

    async def _call(
        self, method: str, engine: Engine, path: str, body: bytes | None = None
    ) -> tuple[int, bytes]:
        url, headers = engine.url + path, {"Content-Type": "application/json"}
        if engine.api_key:
            headers["Authorization"] = f"Bearer {engine.api_key}"
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoAnswer(type(error).__name__) from None


def _decode(data: bytes, shape: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=shape)
    except ValueError:
        raise NoAnswer("its reply was not understood") from None
