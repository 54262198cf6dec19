"""Reads requests for one model: locally where that agrees with the engine, else by asking it."""

import asyncio
import logging
import math
import time
from array import array
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp

from warmroute.protos.digest import TOKEN_TYPECODE
from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.prompt.content import Content
from warmroute.router.prompt.digester import Digested, nothing_digested
from warmroute.router.prompt.encoder import HARD_TEXT, Encoder
from warmroute.router.prompt.engine import Engine, EngineRenderer, NoAnswer
from warmroute.router.prompt.local import Draft, LocalReader, digest_tokens
from warmroute.router.prompt.markers import ask_for_marked_tokens
from warmroute.router.prompt.model_files import ModelFiles
from warmroute.router.prompt.probes import Sample, ask_for_samples, load_agreeing
from warmroute.router.prompt.prompt import Fields, Kind, Marker, NotLocal, Prompt, PromptError, Slow
from warmroute.router.prompt.template import ChatSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")

RECHECK_S = 10.0
# Few, because each one that runs Python delays the event loop's turn with the GIL.
_THREAD_COUNT = 3
_THREADS = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="prompt")


class PromptReader:
    _local: LocalReader

    def __init__(
        self, worker: WorkerInfo, session: aiohttp.ClientSession, chat_template: str | None
    ) -> None:
        self._worker = worker
        self._renderer = EngineRenderer(session, worker.models[0])
        self._settings = ChatSettings(chat_template)
        self._files: ModelFiles | None = None
        # The kinds of request whose local tokens were seen to equal the engine's.
        self._confirmed: Collection[Kind] = ()
        # Until an engine has been asked.
        self._check_at_s = 0.0

    @classmethod
    async def open(
        cls, worker: WorkerInfo, session: aiohttp.ClientSession, chat_template: str | None
    ) -> "PromptReader":
        """`chat_template` is a template's text, or None for the model's own."""
        reader = cls(worker, session, chat_template)
        try:
            reader._files = await asyncio.to_thread(ModelFiles.load, worker.model_source)
        except Exception as error:  # The hub's client has no one class for its failures.
            logger.warning("Cannot load the tokenizer of %s: %s", worker.model_source, error)
        if not (worker.url and await reader._check(Engine(worker.url, worker.api_key))):
            await reader._load(reader._settings, [], uses_templates=True)
        return reader

    @property
    def keeps_late_system(self) -> bool:
        """Whether the template is known to show a later system message where it stands."""
        return self._local.keeps_late_system

    async def read(
        self,
        kind: Kind,
        fields: Fields,
        seed: int,
        block_sizes: Collection[int],
        engine_url: str,
        markers: Sequence[Marker] = (),
        api_key: str = "",
    ) -> Prompt:
        """`engine_url` is empty if there is no engine to ask.

        Raises PromptError only for a request that is malformed or past a stated limit.
        """
        if engine_url and time.monotonic() >= self._check_at_s:
            await self._check(Engine(engine_url, api_key))
        local, confirmed = self._local, kind in self._confirmed
        start = nothing_digested(seed, *block_sizes)
        draft = await _run(local.draft, kind, fields, seed, markers)
        try:
            done, marked = await _run(local.digest, draft, start)
        except NotLocal:
            engine = Engine(engine_url, api_key)
            prompt = await self._ask(kind, fields, draft, start, engine, markers)
        else:
            prompt = Prompt(done.token_count, done.digests, draft.home_key, False, marked)
            if draft.media_count:
                prompt.token_count = max(done.token_count + 1, self._estimate(draft))
            elif confirmed or isinstance(draft.content, list):
                prompt.exact, prompt.content = True, local.content(draft)
        prompt.shape = draft.shape
        return prompt

    async def _ask(
        self,
        kind: Kind,
        fields: Fields,
        draft: Draft,
        start: Digested,
        engine: Engine,
        markers: Sequence[Marker],
    ) -> Prompt:
        rendered = None
        if engine.url:
            with suppress(NoAnswer):
                rendered = await self._renderer.render(engine, kind, fields, draft.media_count > 0)
        if rendered is None:
            return Prompt(self._estimate(draft), start.digests, draft.home_key, exact=False)
        done = await _run(digest_tokens, rendered.tokens[: rendered.known_tokens], start)
        prompt = Prompt(len(rendered.tokens), done.digests, draft.home_key, rendered.exact)
        if not rendered.exact or rendered.known_tokens < len(rendered.tokens):
            return prompt

        async def render(changed: Fields) -> list[int] | None:
            with suppress(NoAnswer, PromptError):
                other = await self._renderer.render(engine, kind, changed, media=False)
                return other.tokens if other else None
            return None

        prompt.content = Content(array(TOKEN_TYPECODE, rendered.tokens))
        if markers and draft.options.truncate_prompt_tokens is None:
            prompt.marked_tokens = await ask_for_marked_tokens(
                markers, fields, rendered.tokens, render
            )
        return prompt

    def _estimate(self, draft: Draft) -> int:
        # An engine serves nothing longer, so a higher guess could only mislead the scheduler.
        return min(draft.estimated_tokens, self._worker.context_tokens)

    async def _check(self, engine: Engine) -> bool:
        """Learns how the engine renders. If it does not answer, a later request tries again."""
        self._check_at_s = math.inf
        checked = False
        try:
            fingerprint = await self._renderer.fingerprint(engine)
            samples = await ask_for_samples(self._renderer, engine)
            if fingerprint:
                await self._load(fingerprint.manifest.flags, samples, fingerprint.uses_templates)
            else:
                await self._load(self._settings, samples, uses_templates=True)
            checked = True
        except NoAnswer as error:
            logger.warning("Cannot compare tokens with %s yet: %s", engine.url, error)
        finally:
            # Also if the request that came upon the check was cancelled.
            if not checked:
                self._check_at_s = time.monotonic() + RECHECK_S
        return checked

    async def _load(
        self, settings: ChatSettings, samples: list[Sample], uses_templates: bool
    ) -> None:
        tokenizer = None
        agrees: dict[Kind, bool] = {}
        if self._files:
            tokenizer, agrees = await asyncio.to_thread(
                load_agreeing, self._files, settings, samples
            )
        if tokenizer and tokenizer.encoder.fast:
            await _warm_up(tokenizer.encoder)
        renders_chat = bool(tokenizer) and uses_templates and agrees.get("chat", True)
        self._local = LocalReader(tokenizer, renders_chat, self._worker.context_tokens)
        self._confirmed = {kind for kind in agrees if agrees[kind]}
        if not renders_chat:
            logger.warning(
                "Cannot render chats for %s as its engine does, so the engine will be asked for "
                "each one's tokens, which is slower",
                self._worker.models[0],
            )


async def _warm_up(encoder: Encoder) -> None:
    """Each thread builds tables at its first text, which would hold a request for tens of ms."""
    # Long enough to wake the tokenizer's own threads too.
    encode = partial(encoder.encode, [HARD_TEXT * 1000])
    run = asyncio.get_running_loop().run_in_executor
    await asyncio.gather(*(run(_THREADS, encode) for _ in range(_THREAD_COUNT)))
    encoder.encode([HARD_TEXT])


async def _run(step: Callable[..., T], *arguments: Any) -> T:
    """On the event loop if the work is short, since passing it to a thread would cost more."""
    try:
        return step(*arguments, True)
    except Slow:
        pass
    return await asyncio.get_running_loop().run_in_executor(
        _THREADS, partial(step, *arguments, False)
    )
