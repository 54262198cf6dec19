"""What reading a request gives, and the ways it fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

Kind = Literal["chat", "completion"]
# A request body's top level, with each value still in JSON.
Fields = Mapping[str, msgspec.Raw]


@dataclass(frozen=True, slots=True)
class Prompt:
    token_count: int
    # By block size. They stop before the first block that cannot be known, as after an image.
    digests: Mapping[int, Sequence[int]]
    # The ring key: the same on every router, and for every turn of a conversation.
    home_key: int
    # `token_count` is known to be the engine's, so a prompt may be refused as too long on it.
    exact: bool


class PromptError(ValueError):
    """The request is malformed. The message names the cause and may be sent to the client."""


class NotLocal(ValueError):
    """Only the engine can say what this request's tokens are, or that it has none."""


class Slow(Exception):
    """A step that was asked to hurry would hold up the event loop, and has done nothing."""
