"""vLLM's KV events on the wire, which the agent reads and the built-in engine writes."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Final

import msgspec

# The engine's own name for a block, which means nothing to us.
BlockHash = int | bytes
Token = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]

SEQUENCE_BYTES: Final = 8
END_OF_REPLAY: Final = b"\xff" * SEQUENCE_BYTES


class _Event(msgspec.Struct, tag=True):
    """Fields are in vLLM's order, since older releases send them as an array."""


class BlockStored(_Event):
    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[Token]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    # For each block: the adapter's name, then its media, then the salt (first block only).
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None


class BlockRemoved(_Event):
    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(_Event):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared
_TYPES: Final[dict[str, type[Event]]] = {
    kind.__name__: kind for kind in (BlockStored, BlockRemoved, AllBlocksCleared)
}


class _Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[dict[str, Any] | list[Any]]


def encode_batch(events: Sequence[Event]) -> bytes:
    return msgspec.msgpack.encode((time.time(), events, 0))


def decode_batch(payload: bytes) -> list[Event]:
    """The events of one batch, less those of unknown types. Raises ValueError if it is garbled."""
    try:
        batch = msgspec.msgpack.decode(payload, type=_Batch)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    events = []
    for fields in batch.events:
        tag = fields.get("type") if isinstance(fields, dict) else next(iter(fields), None)
        if (kind := _TYPES.get(str(tag))) is None:
            continue
        if isinstance(fields, list):
            fields = dict(zip(kind.__struct_fields__, fields[1:], strict=False))
        events.append(msgspec.convert(fields, kind, builtin_types=(bytes,)))
    return events
