"""Runs the faults in turn, and judges every call."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from math import inf
from time import monotonic

import aiohttp

from warmroute.benchmarks import MODEL
from warmroute.benchmarks.faults.clients import Call, keep_calling
from warmroute.benchmarks.faults.engine import PROFILE
from warmroute.benchmarks.faults.episodes import FAULTS, NEED_FAR, Episode
from warmroute.benchmarks.faults.stage import HOME, NeverHappened, set_stage
from warmroute.router.prompt import Tokenizer
from warmroute.workers.engine.server import BuiltinSettings, run_builtin

# Predictions count as exact again after this long without a wrong one: over two turns of each
# conversation.
_CLEAN_S, _MAX_WATCH_S = 4.0, 20.0


@dataclass(frozen=True)
class Row:
    fault: str
    # How many calls were "right", "doomed", "lost", "twice", "wrong" and "abroad".
    verdicts: Counter[str]
    caught: int
    longest_pause_s: float
    # From the mending. The second is infinite if it never happened.
    back_s: float | None
    exact_s: float


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    problems: list[str]
    # The confined tenant's prompts that engines have computed.
    confined_at_home: int
    confined_abroad: int


async def run_faults(names: Collection[str], seed: int, announce: Callable[[str], None]) -> Result:
    episodes: list[Episode] = []
    problems = []
    async with set_stage(with_far=not NEED_FAR.isdisjoint(names)) as stage:
        async with keep_calling(stage, seed) as calls:
            for name in (name for name in FAULTS if name in names):
                announce(name)
                episodes.append(episode := Episode(name, stage, calls))
                try:
                    await FAULTS[name](episode)
                except NeverHappened as error:
                    problems.append(f"{name}: waited in vain until {error}.")
                    problems.append(stage.home.fleet.output())
                    break
                await _watch(calls)
        at_home, abroad = (
            sum(engine.confined_prompts for engine in region.engines) if region else 0
            for region in (stage.home, stage.far)
        )
    if abroad:
        problems.append(f"The other region computed {abroad} prompts of the confined tenant.")
    texts, rows = await _unbroken_texts(calls), []
    ends_s = [*(episode.started_s for episode in episodes[1:]), inf]
    for episode, end_s in zip(episodes, ends_s, strict=True):
        own = [call for call in calls if episode.started_s <= (call.ended_s or 0) < end_s]
        verdicts = [(call, judge(call, texts[call], episode.doomed(call))) for call in own]
        problems += [
            f"{episode.name}: {verdict}: a {call.style} call of the {call.tenant} tenant, "
            f"{call.started_s - episode.started_s:+.1f} s into it: {call.error or call.text!r}"
            for call, verdict in verdicts
            if verdict not in ("right", "doomed")
        ]
        rows.append(_row(episode, own, Counter(verdict for _, verdict in verdicts), end_s))
    return Result(rows, problems, at_home, abroad)


def judge(call: Call, unbroken_text: str, is_doomed: bool) -> str:
    if call.tenant == "confined" and call.region not in (None, HOME):
        return "abroad"
    if call.endings > 1 or len(call.ids) > 1:
        return "twice"
    if not unbroken_text.startswith(call.text):
        return "wrong"
    if call.error:
        return "doomed" if is_doomed else "lost"
    is_whole = call.endings and call.text == unbroken_text
    return "right" if is_whole and call.output_tokens == call.body["max_tokens"] else "wrong"


async def _watch(calls: Sequence[Call]) -> None:
    began_s = monotonic()
    while monotonic() < began_s + _MAX_WATCH_S:
        wrong_s = max((call.started_s for call in calls if call.mispredicted), default=0)
        if monotonic() > max(began_s, wrong_s) + _CLEAN_S:
            return
        await asyncio.sleep(0.2)


def _row(episode: Episode, calls: Sequence[Call], verdicts: Counter[str], end_s: float) -> Row:
    mended_s = episode.mended_s or episode.started_s
    wrong_s = max((call.started_s for call in calls if call.mispredicted), default=0)
    end_s = min(end_s, max((call.started_s for call in calls), default=0))
    return Row(
        episode.name,
        verdicts,
        len(episode.caught),
        max((call.longest_pause_s for call in calls), default=0),
        episode.back_s and episode.back_s - mended_s,
        inf if wrong_s > end_s - _CLEAN_S / 4 else max(wrong_s - mended_s, 0),
    )


async def _unbroken_texts(calls: Sequence[Call]) -> dict[Call, str]:
    """What an engine that nothing disturbs answers to each."""
    instant = replace(PROFILE, step_s=0, prefill_token_s=0, decode_context_s=0, attention_s=0)
    settings = BuiltinSettings("sim", MODEL, profile=instant)
    async with (
        run_builtin(settings, Tokenizer.load(MODEL)) as url,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=16)) as session,
    ):

        async def ask(call: Call) -> str:
            async with session.post(f"{url}/v1/chat/completions", json=call.body) as reply:
                return str((await reply.json())["choices"][0]["message"]["content"])

        return dict(zip(calls, await asyncio.gather(*map(ask, calls)), strict=True))
