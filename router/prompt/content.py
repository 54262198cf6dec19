"""What it takes to send a prompt to an engine again."""

import asyncio
import sys
from array import array
from dataclasses import dataclass, field

from warmroute.router.prompt.encoder import Encoder


@dataclass(eq=False, slots=True)
class Content:
    """Most prompts are never sent again, so text is kept as it is until its tokens are wanted."""

    source: "bytes | array[int]" = field(repr=False)
    # For UTF-8 text, and whether special tokens go around it.
    encoder: Encoder | None = None
    special: bool = False
    adapter: str | None = None
    salt: str | None = field(default=None, repr=False)

    @property
    def size_bytes(self) -> int:
        return sys.getsizeof(self.source)

    async def tokens(self) -> "array[int]":
        if isinstance(self.source, bytes):
            self.source = await asyncio.to_thread(self._encode, self.source)
        return self.source

    def _encode(self, text: bytes) -> "array[int]":
        assert self.encoder
        tokens = self.encoder.encode([text.decode()])[0]
        if self.special:
            tokens[:0] = array(tokens.typecode, self.encoder.opening)
            tokens.extend(self.encoder.closing)
        return tokens
