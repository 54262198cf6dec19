"""The `torch` executor: a real model through transformers, with its KV in the pool's blocks."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from warmroute.workers.engine.batcher import Chunk, Sequence, Step
from warmroute.workers.engine.generation import Generation
from warmroute.workers.engine.profile import Profile
from warmroute.workers.errors import EngineError

# Below this, vLLM too samples greedily.
_GREEDY_TEMPERATURE = 1e-5


class _PagedLayer(DynamicLayer):
    """One layer's KV for every block of the pool, shown to the model as one sequence's."""

    def __init__(self, slot_count: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._slot_count = slot_count
        self._stores: list[torch.Tensor] = []
        # Where each position of the current sequence lives, and how many are computed already.
        self.slots = torch.empty(0)
        self.start = 0

    def get_seq_length(self) -> int:
        return self.start

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        news = key_states[0].transpose(0, 1), value_states[0].transpose(0, 1)
        self._stores = self._stores or [n.new_empty(self._slot_count, *n.shape[1:]) for n in news]
        for store, new in zip(self._stores, news, strict=True):
            store[self.slots[self.start :]] = new
        keys, values = (s.index_select(0, self.slots).transpose(0, 1)[None] for s in self._stores)
        return keys, values


class TransformerExecutor:
    def __init__(
        self, source: str, profile: Profile, block_size: int, thread: ThreadPoolExecutor
    ) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        # In half precision, where a prompt is cut into steps would change the likeliest token.
        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self._model = model.to(self._device)
        layers = DynamicCache(config=model.config).layers
        if any(type(layer) is not DynamicLayer for layer in layers):
            raise ValueError("it has layers other than full attention, which need vLLM")
        self._layers = [_PagedLayer(profile.cache_tokens) for _ in layers]
        positions = model.config.get_text_config().max_position_embeddings
        self.profile = replace(profile, context_tokens=min(profile.context_tokens, positions))
        self._block_size = block_size
        self._thread = thread
        # The first pass is slow, so it is not left to the first request.
        self._forward([0], 0, [0])

    async def run(self, step: Step) -> dict[Sequence, int]:
        decodes = [Chunk(s, s.computed_tokens, s.computed_tokens + 1) for s in step.decodes]
        # An abort takes a sequence's blocks away, but they are in the cache and must be filled.
        # The order is the batcher's, since a chunk can hit blocks that an earlier one fills.
        work = [(chunk, list(chunk.sequence.blocks)) for chunk in (*decodes, *step.prefills)]
        return await asyncio.wrap_future(self._thread.submit(self._compute, work))

    def _compute(self, work: list[tuple[Chunk, list[int]]]) -> dict[Sequence, int]:
        sampled = {}
        for (sequence, start, end), blocks in work:
            generation = cast(Generation, sequence)
            logits = self._forward(generation.tokens[start:end], start, blocks)
            if end == len(generation.tokens):
                sampled[sequence] = _sample(logits, generation)
        return sampled

    @torch.inference_mode()
    def _forward(self, tokens: list[int], start: int, blocks: list[int]) -> torch.Tensor:
        size = self._block_size
        slots = (torch.tensor(blocks)[:, None] * size + torch.arange(size)).flatten()
        slots = slots[: start + len(tokens)].to(self._device)
        for layer in self._layers:
            layer.slots, layer.start = slots, start
        output = self._model(
            torch.tensor([tokens], device=self._device),
            cache=Cache(layers=list(self._layers)),
            logits_to_keep=1,
        )
        return cast(torch.Tensor, output.logits[0, -1])


def _sample(logits: torch.Tensor, generation: Generation) -> int:
    if generation.temperature < _GREEDY_TEMPERATURE:
        return int(logits.argmax())
    chances, tokens = (logits / generation.temperature).softmax(-1).sort(descending=True)
    totals = chances.cumsum(0)
    nucleus = totals[: int(torch.searchsorted(totals, generation.top_p)) + 1]
    draw = generation.randomness.random() * float(nucleus[-1])
    return int(tokens[torch.searchsorted(nucleus, draw)])


@asynccontextmanager
async def load_transformer(
    source: str, profile: Profile, block_size: int
) -> AsyncIterator[TransformerExecutor]:
    # Always the same thread, since torch keeps a pool of its own for each.
    thread = ThreadPoolExecutor(1, thread_name_prefix="torch")
    try:
        loading = thread.submit(TransformerExecutor, source, profile, block_size, thread)
        try:
            executor = await asyncio.wrap_future(loading)
        except (OSError, ValueError) as error:
            raise EngineError(f"The torch engine cannot load {source}: {error}") from error
        yield executor
    finally:
        thread.shutdown(wait=False)
