"""What travels with a job and its placement so that a miss can be explained. None of it is text."""

from typing import Literal

from msgspec import Struct

# What the client did, and what the fleet did.
Change = Literal[
    "model_changed", "tools_changed", "system_changed", "message_changed", "template_changed"
]
Loss = Literal["first_sight", "too_short", "expired", "evicted", "worker_lost", "load", "region"]

HASH_BYTES = 8


class Outline(Struct, gc=False, array_like=True):
    """A request's parts as hashes. Unlike digests, they depend on neither model nor position."""

    request_id: str
    # How long the router had had the request when it made the job.
    age_s: float
    # The hash of the tenant's and the client's salt. Prompts are compared only within one.
    scope: int
    # The hash of the reply's id, and of the one that the client wants it compared with, or 0.
    reply: int
    compared_reply: int = 0
    # HASH_BYTES for each, and how many of the first are instructions.
    messages: bytes = b""
    system_count: int = 0
    tools: int = 0
    reasoning_effort: int = 0
    # Hashes that survive a small change to the tools or instructions, and about how long those are.
    landmarks: tuple[int, ...] = ()
    opening_tokens: int = 0
    # It has markers, and all cover too little for a lease.
    short_markers: bool = False
    # False for a call such as an embedding, of which there is nothing to explain.
    reads_prompt: bool = True


class Difference(Struct, gc=False, array_like=True):
    """How a prompt departs from an earlier one."""

    # None if it only adds to it.
    change: Change | None
    # About how many tokens could have been reused but for the change.
    reusable_tokens: int
    # The first that differs, for `message_changed`.
    message: int = 0
    effort_changed: bool = False


class Finding(Struct, gc=False, array_like=True):
    """All that explains a miss, but for the engine's count of cached tokens."""

    prompt_tokens: int
    block_size: int
    # Its leading tokens that were in an earlier prompt, and the cause if they are not cached.
    seen_tokens: int = 0
    loss: Loss = "evicted"
    # Whether it holds the whole of an earlier prompt, as a conversation's next turn does.
    follows: bool = False
    # From the earlier prompt that it seems to be a changed form of.
    difference: Difference | None = None
    # From the one that the client named. None if that is not known.
    comparison: Difference | None = None
