"""What reading a request gives, and the ways it fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from warmroute.router.prompt.content import Content

Kind = Literal["chat", "completion"]
# A request body's top level, with each value still in JSON.
Fields = Mapping[str, msgspec.Raw]

# In place of a message's index, for a marker on a tool.
TOOLS = -1


@dataclass(frozen=True, slots=True)
class Marker:
    """A client's wish that a chat be kept cached up to some place in it."""

    lifetime_s: float
    # An index into `messages`, or TOOLS.
    message: int
    # The last content part, or tool, that is covered. None covers them all.
    part: int | None = None
    # For a named lease.
    name: str | None = None


class Shape(msgspec.Struct, kw_only=True):
    """What tells one turn of a chat from another. It is shared, and must not be changed."""

    # 8 bytes for each message, whatever its model, its salt, and the form of its JSON.
    hashes: bytes = b""
    # Of all the messages' text and tool calls' arguments.
    text_chars: int = 0
    # The system and developer messages that open the chat, and the text of the longest.
    system_count: int = 0
    system_chars: int = 0
    system_text: str = ""


@dataclass(slots=True)
class Prompt:
    token_count: int
    # By block size. They stop before the first block that cannot be known, as after an image.
    digests: Mapping[int, Sequence[int]]
    # The ring key: the same on every router, and for every turn of a conversation.
    home_key: int
    # `token_count` is known to be the engine's, so a prompt may be refused as too long on it.
    exact: bool
    # How many tokens each marker covers, or None where that cannot be known. Empty if it is
    # known for none.
    marked_tokens: Sequence[int | None] = ()
    # None unless every token is known.
    content: Content | None = None
    # None for a completion.
    shape: Shape | None = None


class PromptError(ValueError):
    """The request is malformed. The message names the cause and may be sent to the client."""


class NotLocal(ValueError):
    """Only the engine can say what this request's tokens are, or that it has none."""


class Slow(Exception):
    """A step that was asked to hurry would hold up the event loop, and has done nothing."""
