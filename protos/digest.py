"""The block digest, which routers derive from requests and agents from KV events."""

from array import array
from collections.abc import Sequence
from struct import iter_unpack

import msgspec
from xxhash import xxh3_64_intdigest

TOKEN_TYPECODE = "I"


def seed(model: str, adapter: str | None = None, salt: str | None = None) -> int:
    """The parent of a prompt's first block. vLLM treats an empty salt as none."""
    return xxh3_64_intdigest(msgspec.msgpack.encode((model, adapter, salt or None)))


def chain(parent: int, tokens: Sequence[int], block_size: int) -> list[int]:
    """One digest for each full block of `tokens`, each covering all that came before it."""
    packed = array(TOKEN_TYPECODE, tokens)
    del packed[len(packed) - len(packed) % block_size :]
    blocks = iter_unpack(f"{block_size * packed.itemsize}s", packed)
    return [parent := xxh3_64_intdigest(block, parent) for (block,) in blocks]
