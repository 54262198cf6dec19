"""Prepares the next call for a stream that has broken off."""

from dataclasses import replace

from warmroute.protos import digest
from warmroute.router.core.job import Job
from warmroute.router.dialects import Kind, Request
from warmroute.router.fleet import Model
from warmroute.router.prompt import Prompt, PromptError
from warmroute.router.prompt.prompt import Fields
from warmroute.router.resume.sequel import NoSequel, Sequel, plan
from warmroute.router.resume.transcript import Transcript


async def resume(
    said: Transcript, request: Request, job: Job, model: Model, salt: str | None, heals: bool
) -> tuple[Sequel, Job]:
    """Raises NoSequel."""
    pool, adapter = model
    seed = digest.seed(pool.name, adapter, salt)
    others = (view.info for view in pool.usable() if view.info.name not in job.avoid)
    worker = next(others, None) or pool.any_worker()

    async def read(kind: Kind, fields: Fields) -> Prompt:
        assert pool.reader
        try:
            return await pool.reader.read(
                kind, fields, seed, pool.block_sizes, worker.url, api_key=worker.api_key
            )
        except PromptError:
            raise NoSequel("a prompt that cannot be extended") from None

    said.catch_up()
    if said.obstacle:
        raise NoSequel(said.obstacle)
    contexts = [info.context_tokens for info in pool.infos()]
    sequel = await plan(request, said.text, read, contexts, heals and not said.finished)
    if said.finished:
        sequel.request = None
    prompt = sequel.prompt
    if prompt.content:
        prompt.content.adapter, prompt.content.salt = adapter, salt
    return sequel, replace(
        job,
        prompt_tokens=prompt.token_count,
        digests=prompt.digests,
        content=prompt.content,
        marks=(),
        # Its client is in the middle of a sentence.
        priority=job.priority - 1,
    )
