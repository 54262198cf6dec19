"""A client for an OpenAI-compatible endpoint that times one streamed answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

import aiohttp
import msgspec
from yarl import URL

from warmroute.benchmarks.workload import BenchError
from warmroute.workers.discovery import Engine, discover
from warmroute.workers.errors import EngineError

Api = Literal["completions", "chat"]


class RequestFailed(BenchError):
    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause}: {detail}" if detail else cause)
        # Free of the server's words, so that failures can be counted by it.
        self.cause = cause


@dataclass(frozen=True, slots=True)
class Answer:
    worker: str | None
    # On the clock of `time.monotonic`.
    first_token_at_s: float
    tpot_s: float | None
    # None where the server does not say.
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        """Some servers announce the role before they have computed anything."""
        return not self.delta or [key for key, value in self.delta.items() if value] != ["role"]


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Endpoint:
    session: aiohttp.ClientSession
    # The server's root, without /v1.
    url: URL
    api: Api
    model: str = ""
    # Whether the server takes `ignore_eos`, without which it may stop early.
    exact_outputs: bool = True

    async def ask(self, turns: Sequence[str], output_tokens: int, timeout_s: float) -> Answer:
        """The user has the first of `turns`. `timeout_s` bounds the wait for each token."""
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.exact_outputs:
            body["ignore_eos"] = True
        if self.api == "chat":
            path = "v1/chat/completions"
            body["messages"] = [
                {"role": role, "content": turn}
                for role, turn in zip(cycle(("user", "assistant")), turns)
            ]
        else:
            path, body["prompt"] = "v1/completions", "".join(turns)
        try:
            async with (
                asyncio.timeout(timeout_s) as deadline,
                self.session.post(self.url / path, json=body, allow_redirects=False) as reply,
            ):
                await _check(reply)
                return await _read_stream(reply, deadline, timeout_s)
        except TimeoutError:
            raise RequestFailed("timed out") from None
        except aiohttp.ClientError as error:
            raise RequestFailed("connection failed", str(error)) from error
        except (ValueError, aiohttp.http.HttpProcessingError) as error:
            raise RequestFailed("malformed stream", str(error)) from error

    async def engine(self) -> Engine:
        """What it says of its caches, if it is an engine."""
        try:
            async with asyncio.timeout(30):
                return await discover(self.session, str(self.url))
        except (EngineError, TimeoutError) as error:
            raise BenchError(f"This needs the URL of an engine, not a router. {error}") from error

    async def _prepare(self, model: str | None, timeout_s: float) -> None:
        try:
            async with (
                asyncio.timeout(timeout_s),
                self.session.get(self.url / "v1/models", allow_redirects=False) as reply,
            ):
                await _check(reply)
                listed = msgspec.json.decode(await reply.read(), type=_Models).data
        except (aiohttp.ClientError, TimeoutError, RequestFailed, msgspec.DecodeError) as error:
            if model is None:
                cause = str(error) or "timed out"
                raise BenchError(f"Cannot list the models at {self.url}: {cause}") from error
            listed = []
        if model is None and not listed:
            raise BenchError(f"{self.url} lists no models.")
        self.model = model or listed[0].id
        for self.exact_outputs in (True, False):
            try:
                await self.ask(["Hello"], 2, timeout_s)
                return
            except RequestFailed as error:
                if not (self.exact_outputs and error.cause in ("HTTP 400", "HTTP 422")):
                    raise BenchError(f"A trial request to {self.url} failed: {error}") from error


@asynccontextmanager
async def open_endpoint(
    url: str,
    *,
    api: Api = "chat",
    model: str | None = None,
    api_key: str | None = None,
    timeout_s: float = 60,
) -> AsyncIterator[Endpoint]:
    """Finds the model if none is named, and makes sure with one request that it answers."""
    async with aiohttp.ClientSession(
        # An open loop never waits for a connection, nor reuses one that a server is about to close.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        endpoint = Endpoint(session, _root(url), api)
        await endpoint._prepare(model, timeout_s)
        yield endpoint


def _root(url: str) -> URL:
    try:
        root = URL(url.rstrip("/").removesuffix("/v1"))
    except ValueError:
        root = URL()
    if root.scheme not in ("http", "https") or not root.host or root.user or root.query:
        raise BenchError("A URL must be like http://127.0.0.1:8000, with no password or query.")
    return root


async def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        detail = (await reply.content.read(300)).decode(errors="replace")
        raise RequestFailed(f"HTTP {reply.status}", detail)


async def _read_stream(
    reply: aiohttp.ClientResponse, deadline: asyncio.Timeout, timeout_s: float
) -> Answer:
    loop = asyncio.get_running_loop()
    first_s = last_s = 0.0
    chunks, finished, usage = 0, False, _Usage()
    async for line in reply.content:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() == b"[DONE]":
            continue
        chunk = _decode_chunk(data)
        if chunk.error:
            raise RequestFailed("error in the stream", str(chunk.error))
        usage = chunk.usage or usage
        if chunk.choices and chunk.choices[0].has_output:
            last_s = time.monotonic()
            first_s = first_s or last_s
            chunks += 1
            finished = finished or chunk.choices[0].finish_reason is not None
            deadline.reschedule(loop.time() + timeout_s)
    if not finished:
        raise RequestFailed("stream ended early")
    output_tokens = usage.completion_tokens or chunks
    return Answer(
        worker=reply.headers.get("x-warmroute-worker"),
        first_token_at_s=first_s,
        tpot_s=(last_s - first_s) / (output_tokens - 1) if output_tokens > 1 else None,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=(usage.prompt_tokens_details or _Details()).cached_tokens,
        output_tokens=output_tokens,
    )
