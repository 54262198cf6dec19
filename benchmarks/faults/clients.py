"""The load: clients that hold conversations, never retry, and note all that they are told."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal

import aiohttp

from warmroute.benchmarks import MODEL
from warmroute.benchmarks.faults.engine import CONFINED_WORD
from warmroute.benchmarks.faults.stage import KEYS, Stage
from warmroute.benchmarks.prompts import WORDS

Style = Literal["chat", "whole", "messages"]

_STYLES: tuple[Style, ...] = ("chat", "messages", "whole")
_SYSTEM_WORDS, _TURN_WORDS, _TURNS, _REPLY_TOKENS = 800, 40, 8, 64
_THINK_S = 0.1
_MAX_REQUEST_S = 90.0


@dataclass(eq=False)
class Call:
    """One request, and what came of it."""

    tenant: str
    # Each client has its own, which tells what router it is connected to.
    address: str
    style: Style
    body: dict[str, Any]
    started_s: float = field(default_factory=monotonic)
    ended_s: float | None = None
    longest_pause_s: float = 0.0
    worker: str | None = None
    region: str | None = None
    predicted_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    text: str = ""
    # A reply has one of each.
    ids: set[str] = field(default_factory=set)
    endings: int = 0
    # What the client was told of a failure, by the router or by its own socket.
    error: str | None = None
    disconnected: bool = False

    @property
    def mispredicted(self) -> bool:
        return not self.error and self.cached_tokens not in (None, self.predicted_tokens)

    def hear(self, event: dict[str, Any]) -> None:
        """A whole reply or an event, in either dialect."""
        if "error" in event:
            self.error = event["error"]["message"]
        if name := event.get("id") or event.get("message", {}).get("id"):
            self.ids.add(name)
        for choice in event.get("choices", ()):
            self.text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            self.endings += bool(choice["finish_reason"])
        self.text += event.get("delta", {}).get("text", "")
        self.endings += event.get("type") == "message_stop"
        if (usage := event.get("usage")) and self.style == "messages":
            self.cached_tokens = usage["cache_read_input_tokens"]
            self.output_tokens = usage["output_tokens"]
        elif usage:
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            self.output_tokens = usage["completion_tokens"]


@asynccontextmanager
async def keep_calling(stage: Stage, seed: int) -> AsyncIterator[list[Call]]:
    """Yields the calls so far, as a growing list. Leaving waits for those in flight."""
    calls: list[Call] = []
    over = asyncio.Event()
    roles = ["open"] * 6 + ["confined"] * 3 + ["roaming"] * 3 * bool(stage.far)

    async def client(number: int, role: str) -> None:
        address, style = f"127.0.1.{number + 1}", _STYLES[number % len(_STYLES)]
        tenant = "confined" if role == "confined" else "open"
        connector = aiohttp.TCPConnector(force_close=True, local_addr=(address, 0))
        timeout = aiohttp.ClientTimeout(total=_MAX_REQUEST_S)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            for turn, body in _turns(random.Random(f"{seed} {number}"), role):
                # A roaming conversation begins far away, so that its next turn is forwarded.
                region = stage.far if stage.far and role == "roaming" and not turn else stage.home
                if region is stage.far:
                    body["max_tokens"] = 1
                if over.is_set():
                    return
                calls.append(call := Call(tenant, address, style, body))
                await _send(session, region.fleet.url, call)
                await asyncio.sleep(_THINK_S * (10 if call.error else 1))

    tasks = [asyncio.create_task(client(*each)) for each in enumerate(roles)]
    try:
        yield calls
        over.set()
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _turns(rng: random.Random, role: str) -> Iterator[tuple[int, dict[str, Any]]]:
    def words(number: int) -> str:
        return "".join(rng.choices(WORDS, k=number))

    while True:
        system = CONFINED_WORD * (role == "confined") + words(_SYSTEM_WORDS)
        messages = [{"role": "system", "content": system}]
        for turn in range(2 if role == "roaming" else rng.randint(_TURNS // 2, _TURNS)):
            messages.append({"role": "user", "content": words(rng.randint(1, _TURN_WORDS))})
            yield turn, {"model": MODEL, "messages": list(messages), "max_tokens": _REPLY_TOKENS}
            messages.append({"role": "assistant", "content": words(_TURN_WORDS)})


async def _send(session: aiohttp.ClientSession, url: str, call: Call) -> None:
    body, path = call.body, "/v1/chat/completions"
    if call.style == "chat":
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
    elif call.style == "messages":
        system, *messages = body["messages"]
        body = body | {"stream": True, "system": system["content"], "messages": messages}
        path = "/v1/messages"
    headers = {"Authorization": f"Bearer {KEYS[call.tenant]}"}
    heard_s = call.started_s
    try:
        async with session.post(url + path, json=body, headers=headers) as reply:
            call.worker = reply.headers.get("x-warmroute-worker")
            call.region = reply.headers.get("x-warmroute-region")
            if predicted := reply.headers.get("x-warmroute-predicted-cached-tokens"):
                call.predicted_tokens = int(predicted)
            if reply.content_type != "text/event-stream":
                call.hear(await reply.json())
            async for line in reply.content:
                if line.startswith(b"data: {") and b'"ping"' not in line:
                    call.hear(json.loads(line[6:]))
                    call.longest_pause_s = max(call.longest_pause_s, monotonic() - heard_s)
                    heard_s = monotonic()
    except TimeoutError:
        call.error = f"No end in {_MAX_REQUEST_S:g} s."
    except aiohttp.ClientError as error:
        call.error, call.disconnected = type(error).__name__, True
    call.ended_s = monotonic()
