"""Drives the batcher with an executor in real time, and publishes what the cache does."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from warmroute.protos import digest
from warmroute.workers.engine.batcher import Batcher, Removed, Step
from warmroute.workers.engine.generation import Executor, Generation
from warmroute.workers.events import AllBlocksCleared, BlockRemoved, BlockStored, Event

logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, executor: Executor, block_size: int, publish: Callable[[list[Event]], None]
    ) -> None:
        self.batcher = Batcher(executor.profile, block_size)
        # Totals over all requests admitted so far.
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._executor = executor
        self._publish = publish
        self._unpublished: list[Event] = []
        self._has_work = asyncio.Event()

    @contextmanager
    def generating(self, generation: Generation) -> Iterator[None]:
        """Leaving aborts what is left of it. Raises ValueError if the prompt is too long."""
        self.batcher.add(generation)
        try:
            self._extend_digests(generation)
            self._has_work.set()
            yield
        finally:
            self.batcher.remove(generation)

    def reset_cache(self) -> bool:
        if done := self.batcher.reset_cache():
            self._unpublished.append(AllBlocksCleared())
            self._flush()
        return done

    async def run(self) -> None:
        while True:
            if (step := self.batcher.plan()) is None:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            self._unpublished += self._events(step)
            try:
                sampled = await self._executor.run(step)
            except Exception:
                logger.exception("A step failed, so its requests have too")
                self._fail_running()
                continue
            self._flush()
            for sequence in self.batcher.complete(step):
                self._append(cast(Generation, sequence), sampled[sequence])

    def _append(self, generation: Generation, token: int) -> None:
        generation.tokens.append(token)
        if token in generation.stop_tokens:
            self.batcher.remove(generation)
        elif not len(generation.tokens) % self.batcher.block_size:
            self._extend_digests(generation)
        generation.output.put_nowait((token, generation.finished))

    def _extend_digests(self, generation: Generation) -> None:
        digests, size = generation.digests, self.batcher.block_size
        parent = digests[-1] if digests else digest.seed("", generation.adapter, generation.salt)
        digests += digest.chain(parent, generation.tokens[len(digests) * size :], size)

    def _fail_running(self) -> None:
        for sequence in list(self.batcher.running):
            self.batcher.remove(sequence)
            cast(Generation, sequence).output.put_nowait(None)
        # The step's blocks entered the cache when it was planned, and may hold nothing.
        self.reset_cache()

    def _flush(self) -> None:
        if self._unpublished:
            self._publish(self._unpublished)
            self._unpublished = []

    def _events(self, step: Step) -> Iterator[Event]:
        hits = {}
        for sequence in step.admitted:
            generation = cast(Generation, sequence)
            self.prompt_tokens += len(generation.tokens)
            self.cached_tokens += generation.computed_tokens
            if generation.reports_hits and generation.computed_tokens:
                hit_blocks = generation.computed_tokens // self.batcher.block_size
                hits[sequence] = self._stored(generation, 0, hit_blocks)
        for event in step.events:
            if isinstance(event, Removed):
                yield BlockRemoved(list(event.digests), "GPU", group_idx=0)
                continue
            if event.sequence in hits:
                yield hits.pop(event.sequence)
            yield self._stored(cast(Generation, event.sequence), event.first, event.last)
        yield from hits.values()

    def _stored(self, generation: Generation, first: int, last: int) -> BlockStored:
        size = self.batcher.block_size
        adapter_keys = [generation.adapter] if generation.adapter else []
        keys = [adapter_keys or None] * (last - first)
        if generation.salt and not first:
            keys[0] = [*adapter_keys, generation.salt]
        return BlockStored(
            block_hashes=list(generation.digests[first:last]),
            parent_block_hash=generation.digests[first - 1] if first else None,
            token_ids=generation.tokens[first * size : last * size],
            block_size=size,
            medium="GPU",
            lora_name=generation.adapter,
            extra_keys=keys,
            group_idx=0,
            kv_cache_spec_kind="full_attention",
            session_id=generation.session_id,
        )
