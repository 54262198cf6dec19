"""Reduces a request to the hashes that its misses are explained from."""

from random import getrandbits
from time import monotonic

from xxhash import xxh3_64_intdigest

from warmroute.router.core.job import Job
from warmroute.router.core.outline import HASH_BYTES, Outline
from warmroute.router.dialects import Reply, Request
from warmroute.router.prompt import Prompt

_SAMPLE_CHARS = 64
# Less than this is neither distinctive nor worth caching.
_LEAST_CHARS = 128


def outline(
    request: Request, reply: Reply, prompt: Prompt, salt: str | None, job: Job, arrived_s: float
) -> Outline:
    scope = xxh3_64_intdigest((salt or "").encode())
    made = Outline(
        request.trace.request_id.decode(),
        monotonic() - arrived_s,
        scope,
        xxh3_64_intdigest(reply.id.encode(), scope) if reply.id else getrandbits(64),
        xxh3_64_intdigest(reply.compared_id.encode(), scope) if reply.compared_id else 0,
    )
    made.reads_prompt = request.kind is not None
    made.short_markers = bool(request.markers) and not job.marks
    fields, shape = request.fields, prompt.shape
    if shape is None:
        if request.kind == "completion" and "prompt" in fields:
            made.landmarks = (xxh3_64_intdigest(fields["prompt"], scope),)
            made.opening_tokens = prompt.token_count
        return made

    made.messages, made.system_count = bytes(shape.hashes), shape.system_count
    if effort := fields.get("reasoning_effort"):
        made.reasoning_effort = xxh3_64_intdigest(effort)
    tools = fields.get("tools", b"")
    samples = _samples(shape.system_text)
    if made.system_count:
        samples.append(made.messages[: made.system_count * HASH_BYTES])
    if tools:
        made.tools = xxh3_64_intdigest(tools)
    if len(tools) >= _LEAST_CHARS:
        # The same in any order of tools or keys.
        samples.append(b"%d" % len(tools))
    if samples:
        made.landmarks = tuple([xxh3_64_intdigest(sample, scope) for sample in samples])
        share = (shape.system_chars + len(tools)) / max(shape.text_chars + len(tools), 1)
        made.opening_tokens = int(share * prompt.token_count)
    return made


def _samples(text: str) -> list[bytes]:
    """One stays the same whatever changes near the top, and one if both ends change a little."""
    if len(text) < _LEAST_CHARS:
        return []
    from_end = len(text) - (1 << len(text).bit_length() - 2)
    middle = len(text) // 2
    if (line := text.find("\n", middle, middle + len(text) // 4)) > 0:
        middle = line
    return [text[at : at + _SAMPLE_CHARS].encode(errors="replace") for at in (from_end, middle)]
