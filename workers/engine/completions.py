"""The built-in engine's chat, completion and render routes."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute.workers.engine.generation import Generation, Tokenizer
from warmroute.workers.engine.runner import Runner
from warmroute.workers.engine.text import TextStream
from warmroute.workers.engine.wire import Completion, Options, Reply, error_body, event

# OpenAI's default for a completion. A chat may fill the context.
_COMPLETION_TOKENS = 16


class Failure(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        self.status = status
        self.body = error_body(status, message, param)


@web.middleware
async def report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (ValueError, RecursionError) as error:
        return web.json_response(error_body(400, str(error)), status=400)
    except Failure as failure:
        return web.json_response(failure.body, status=failure.status)


class Completions:
    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, models: Sequence[str], adapters: Sequence[str]
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._models = models
        self._adapters = adapters

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(path + suffix, handler)
            for path in ("/v1/chat/completions", "/v1/completions")
            for suffix, handler in (("", self._complete), ("/render", self._render))
        ]

    async def _render(self, request: web.Request) -> web.Response:
        chat, _, tokens = await self._read(request)
        rendered = {"token_ids": tokens, "features": None}
        return web.json_response(rendered if chat else [rendered])

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        chat, options, tokens = await self._read(request)
        generation = self._generation(chat, options, tokens)
        reply = Reply(generation, options, generation.adapter or self._models[0], chat)
        pieces = self._pieces(generation, options, reply)
        with self._runner.generating(generation):
            if not options.stream:
                texts, reasons = zip(*[piece async for piece in pieces], strict=True)
                return web.json_response(reply.whole("".join(texts), reasons[-1]))
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            with suppress(ConnectionError):
                await response.prepare(request)
                try:
                    async for piece in pieces:
                        await response.write(reply.chunks(*piece))
                except Failure as failure:
                    await response.write(event(failure.body))
                await response.write_eof(b"data: [DONE]\n\n")
            return response

    async def _pieces(
        self, generation: Generation, options: Options, reply: Reply
    ) -> AsyncIterator[tuple[str, str | None]]:
        """Each token's text, and with the last one the reason for finishing."""
        stops = [options.stop] if isinstance(options.stop, str) else options.stop or []
        stream = TextStream(self._tokenizer.decode, stops)
        reason = None
        while reason is None:
            if (output := await generation.output.get()) is None:
                raise Failure(500, "The engine failed to run the model.")
            token, last = output
            reply.output_tokens += 1
            is_stop = token in generation.stop_tokens
            text = stream.feed([] if is_stop else [token], last)
            reason = "stop" if is_stop or stream.stopped_at else "length" if last else None
            yield text, reason

    async def _read(self, request: web.Request) -> tuple[bool, Options, list[int]]:
        chat = request.path.startswith("/v1/chat/")
        body = msgspec.json.decode(await request.read(), type=dict[str, Any])
        options = msgspec.convert(body, Options)
        if options.model and options.model not in (*self._models, *self._adapters):
            raise Failure(404, f"The model `{options.model}` does not exist.", "model")
        if options.n not in (None, 1):
            raise Failure(400, "The built-in engine gives one choice for each request.", "n")
        if options.stream_options and not options.stream:
            raise Failure(400, "stream_options needs stream to be true.", "stream_options")
        tokenize = self._tokenizer.chat_tokens if chat else self._completion_tokens
        if not (tokens := list(await asyncio.to_thread(tokenize, body))):
            raise ValueError("The prompt is empty.")
        return chat, options, tokens

    def _completion_tokens(self, body: dict[str, Any]) -> Sequence[int]:
        completion = msgspec.convert(body, Completion)
        prompt: Any = completion.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return self._tokenizer.text_tokens(prompt, completion.add_special_tokens)
        if not all(isinstance(token, int) for token in prompt):
            raise Failure(400, "The built-in engine takes one prompt in each request.", "prompt")
        for token in (min(prompt, default=0), max(prompt, default=0)):
            if not 0 <= token < self._tokenizer.vocabulary_size:
                raise ValueError(f"Token id {token} is out of vocabulary")
        return list(prompt)

    def _generation(self, chat: bool, options: Options, tokens: list[int]) -> Generation:
        limit = options.max_completion_tokens or options.max_tokens
        context_tokens = self._runner.batcher.context_tokens
        if limit and limit > context_tokens:
            message = f"max_tokens is {limit}, but the whole context has {context_tokens} tokens."
            raise Failure(400, message, "max_tokens")
        default_limit = context_tokens if chat else _COMPLETION_TOKENS
        return Generation(
            prompt_tokens=len(tokens),
            max_output_tokens=limit or default_limit,
            digests=[],
            tokens=tokens,
            adapter=options.model if options.model in self._adapters else None,
            salt=options.cache_salt,
            session_id=options.session_id,
            reports_hits=(options.vllm_xargs or {}).get("kv_cache_report_mode") == "full",
            stop_tokens=frozenset() if options.ignore_eos else self._tokenizer.eos_tokens,
            open_ended=limit in (None, context_tokens - len(tokens)),
            temperature=1.0 if options.temperature is None else options.temperature,
            top_p=options.top_p or 1.0,
            randomness=random.Random(options.seed),
        )
