"""A sim engine in a process of its own, which can be told to misbehave."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import suppress
from signal import Signals
from typing import Any, Literal, cast
from unittest.mock import patch

import uvloop

from warmroute.benchmarks import MODEL
from warmroute.router.prompt import Tokenizer
from warmroute.workers.engine.batcher import Step
from warmroute.workers.engine.generation import Generation
from warmroute.workers.engine.profile import Profile
from warmroute.workers.engine.publisher import Publisher
from warmroute.workers.engine.server import BuiltinSettings, run_builtin
from warmroute.workers.engine.sim import SimExecutor
from warmroute.workers.events import Event

Mood = Literal["well", "stuck", "slow", "forgetful"]

# A prefill takes long enough to be worth a trip to another region, and caches turn over in a run.
PROFILE = Profile(step_s=0.02, prefill_token_s=1.5e-4, cache_tokens=30_000, context_tokens=8192)
# Only the prompts of the tenant that may not leave its region have this word.
CONFINED_WORD = " confidential"
_SLOW_STEP_S = 1.0


class Engine:
    """The process, as the run sees it."""

    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        # How many prompts with the word it has computed, in all of its lives.
        self.confined_prompts = 0
        self._port = port
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, str(self._port), stdin=pipe, stdout=pipe
        )
        assert self._process.stdout
        if not await self._process.stdout.readline():
            raise RuntimeError("An engine did not start.")
        self._counting = asyncio.create_task(self._count(self._process.stdout))

    async def kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()

    def signal(self, number: Signals) -> None:
        assert self._process
        self._process.send_signal(number)

    def become(self, mood: Mood) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(f"{mood}\n".encode())

    async def _count(self, lines: asyncio.StreamReader) -> None:
        async for _ in lines:
            self.confined_prompts += 1


async def _serve(port: int) -> None:
    mood, tokenizer = "well", Tokenizer.load(MODEL)
    (word,) = tokenizer.text_tokens(CONFINED_WORD, add_special_tokens=False)
    run, publish = SimExecutor.run, Publisher.publish

    async def run_moodily(executor: SimExecutor, step: Step) -> Any:
        for sequence in step.admitted:
            if word in cast(Generation, sequence).tokens:
                print("confined", flush=True)
        while mood == "stuck":
            await asyncio.sleep(0.05)
        if mood == "slow":
            await asyncio.sleep(_SLOW_STEP_S)
        return await run(executor, step)

    def publish_moodily(publisher: Publisher, events: Sequence[Event]) -> None:
        if mood == "forgetful":
            publisher.next_sequence += 1  # Not even a replay brings these back.
        else:
            publish(publisher, events)

    with (
        patch.object(SimExecutor, "run", run_moodily),
        patch.object(Publisher, "publish", publish_moodily),
    ):
        async with run_builtin(
            BuiltinSettings("sim", MODEL, profile=PROFILE, port=port), tokenizer
        ):
            print("ready", flush=True)
            while line := await asyncio.to_thread(sys.stdin.readline):
                mood = line.strip()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
