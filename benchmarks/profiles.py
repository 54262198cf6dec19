"""Engine profiles by name, from a file, or fitted to a live engine."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import msgspec
import numpy as np

from warmroute.benchmarks.endpoint import Endpoint
from warmroute.benchmarks.prompts import PromptWriter
from warmroute.benchmarks.workload import BenchError, Request, Workload
from warmroute.workers.engine.profile import PROFILES, Profile

_MAX_FILE_CHARACTERS = 1 << 16
_REPEATS = 3
_TRIPS = 21
_OUTPUT_TOKENS = 17
# Prompts double in length until they reach either of these.
_LONGEST_TOKENS = 65_536
_LONGEST_S = 3.0


class Sample(NamedTuple):
    """One cold request on an idle engine."""

    prompt_tokens: int
    ttft_s: float
    tpot_s: float


def load_profile(source: str) -> Profile:
    """A built-in name, or a JSON file whose missing fields take the default's values."""
    if source in PROFILES:
        return PROFILES[source]
    try:
        with open(source, encoding="utf-8-sig") as file:
            given = msgspec.json.decode(file.read(_MAX_FILE_CHARACTERS), type=dict[str, Any])
        known = [field.name for field in fields(Profile)]
        if unknown := given.keys() - known:
            raise ValueError(f"unknown field `{min(unknown)}`; the fields are {', '.join(known)}")
        profile = msgspec.convert(given, Profile, strict=False)
        for name, value in asdict(profile).items():
            may_be_zero = name in ("decode_context_s", "attention_s")
            if not (0 < value < 1e9 or (may_be_zero and value == 0)):
                raise ValueError(f"`{name}` cannot be {value}")
    except FileNotFoundError:
        names = ", ".join(PROFILES)
        raise BenchError(f"Profile {source} is not a file, a URL or one of: {names}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BenchError(f"Profile {source}: {error}") from error
    return profile


def save_profile(profile: Profile, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")


async def fit_profile(endpoint: Endpoint, base: Profile) -> Profile:
    """Time an idle engine. It does not publish its batch limits, so those stay as in `base`."""
    engine = await endpoint.engine()
    cache_tokens = min(c.capacity_blocks * c.block_size for c in engine.caches.values())
    context_tokens = min(cache_tokens, engine.context_tokens)
    # The margin is for a chat template.
    longest_tokens = min(_LONGEST_TOKENS, context_tokens - _OUTPUT_TOKENS - 64)
    if longest_tokens < 128:
        raise BenchError(f"A context of {context_tokens} tokens is too short to fit a profile.")
    samples: list[Sample] = []
    for halvings in range(int(math.log2(longest_tokens / 32)), -1, -1):
        tries = [await _sample(endpoint, longest_tokens >> halvings) for _ in range(_REPEATS)]
        samples.append(Sample(*map(median, zip(*tries, strict=True))))
        if samples[-1].ttft_s > _LONGEST_S and len(samples) >= 3:
            break
    return fit(samples, replace(base, cache_tokens=cache_tokens, context_tokens=context_tokens))


def fit(samples: Sequence[Sample], base: Profile) -> Profile:
    """`base` with the four rates that best explain the samples."""
    tokens, ttfts_s, tpots_s = np.array(samples, dtype=float).T
    ones = np.ones_like(tokens)
    step_s, decode_context_s = _solve([ones, tokens + _OUTPUT_TOKENS / 2], tpots_s, tpots_s)
    steps_s = np.ceil(tokens / base.batch_tokens) * step_s
    # The constant is the trip to the engine and back, which does not occupy it.
    _, token_s, attention_s = _solve([ones, tokens, tokens**2 / 2], ttfts_s - steps_s, ttfts_s)
    return replace(
        base,
        # A profile must take some time, even where the engine was too quick to measure.
        step_s=max(step_s, 1e-6),
        prefill_token_s=max(token_s, 1e-9),
        decode_context_s=decode_context_s,
        attention_s=attention_s,
    )


def _solve(columns: list[np.ndarray], times_s: np.ndarray, scales_s: np.ndarray) -> list[float]:
    """Least relative squares. A term that comes out negative is noise, and is dropped."""
    weights = 1 / np.maximum(scales_s, 1e-6)
    matrix = np.array(columns).T * weights[:, None]
    kept = np.ones(len(columns), dtype=bool)
    while True:
        terms = np.zeros(len(columns))
        terms[kept] = np.linalg.lstsq(matrix[:, kept], times_s * weights)[0]
        if (terms >= 0).all():
            return [float(f"{term:.4g}") for term in terms]
        kept &= terms > 0


async def probe(endpoint: Endpoint, profile: Profile, prompt_tokens: int) -> tuple[float, int]:
    """A cached request's time outside an idle engine's steps, and the tokens its template adds."""
    turns, trips_s = _unseen_prompt(prompt_tokens), []
    for _ in range(_TRIPS):
        sent_s = time.monotonic()
        answer = await endpoint.ask(turns, 1, timeout_s=120)
        counted_tokens = answer.prompt_tokens or prompt_tokens
        engine_s = profile.prefill_s(answer.cached_tokens or 0, counted_tokens)
        trips_s.append(answer.first_token_at_s - sent_s - engine_s)
        # Time for the engine's events to reach a router.
        await asyncio.sleep(0.03)
    return max(0.0, median(trips_s)), counted_tokens - prompt_tokens


def _unseen_prompt(tokens: int) -> Sequence[str]:
    request = Request(tokens, 1, range(math.ceil(tokens / 16)))
    return PromptWriter(Workload("probe", 16, [request])).turns(request)


async def _sample(endpoint: Endpoint, prompt_tokens: int) -> Sample:
    turns = _unseen_prompt(prompt_tokens)
    sent_s = time.monotonic()
    answer = await endpoint.ask(turns, _OUTPUT_TOKENS, timeout_s=120)
    if answer.tpot_s is None:
        raise BenchError(f"{endpoint.url} stopped after one token, so decoding cannot be timed.")
    return Sample(
        answer.prompt_tokens or prompt_tokens, answer.first_token_at_s - sent_s, answer.tpot_s
    )
