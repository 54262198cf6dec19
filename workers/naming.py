"""Finds our digest for each block that an engine names by its own hash."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from warmroute.protos import digest
from warmroute.workers.events import BlockHash, BlockStored


class Names:
    """A block is named, opaque or an orphan.

    An opaque block has media in or before it, so no router can know its digest. An orphan hangs
    from a block whose store was missed; it keeps its tokens until that block is named.
    """

    def __init__(self, model: str, block_size: int) -> None:
        self._model = model
        self._block_size = block_size
        # None for an opaque block.
        self.digests: dict[BlockHash, int | None] = {}
        # The parent of each orphan.
        self.orphans: dict[BlockHash, BlockHash] = {}
        self._waiting: dict[BlockHash, dict[BlockHash, Sequence[int]]] = {}

    def learn(self, event: BlockStored) -> Iterator[BlockHash]:
        """Names the blocks of a store, and yields any orphans that this has named too."""
        hashes, parent = event.block_hashes, event.parent_block_hash
        salt, plain_blocks = _read_keys(event)
        tokens = event.token_ids[: plain_blocks * self._block_size]
        if parent is not None and parent not in self.digests:
            self._keep_orphans(parent, hashes[:plain_blocks], tokens)
            named: dict[BlockHash, int | None] = dict.fromkeys(hashes[plain_blocks:])
        else:
            root = digest.seed(self._model, event.lora_name, salt)
            start = root if parent is None else self.digests[parent]
            named = dict.fromkeys(hashes)
            if start is not None:
                chain = digest.chain(start, tokens, self._block_size)
                named.update(zip(hashes, chain, strict=False))
        self.digests.update(named)
        if self.orphans:
            yield from self._adopt(list(named))

    def forget(self, block: BlockHash) -> None:
        self.digests.pop(block, None)
        self._stop_waiting(block)

    def _keep_orphans(self, parent: BlockHash, hashes: list[BlockHash], tokens: list[int]) -> None:
        size = self._block_size
        for index, block in enumerate(hashes):
            if block not in self.digests and block not in self.orphans:
                self.orphans[block] = parent
                own_tokens = array(digest.TOKEN_TYPECODE, tokens[index * size : (index + 1) * size])
                self._waiting.setdefault(parent, {})[block] = own_tokens
            parent = block

    def _adopt(self, parents: list[BlockHash]) -> Iterator[BlockHash]:
        while parents:
            parent = parents.pop()
            self._stop_waiting(parent)
            start = self.digests[parent]
            for block, tokens in list(self._waiting.get(parent, {}).items()):
                self._stop_waiting(block)
                self.digests[block] = (
                    None if start is None else digest.chain(start, tokens, self._block_size)[0]
                )
                parents.append(block)
                yield block

    def _stop_waiting(self, block: BlockHash) -> None:
        if (parent := self.orphans.pop(block, None)) is not None:
            del self._waiting[parent][block]
            if not self._waiting[parent]:
                del self._waiting[parent]


def _read_keys(event: BlockStored) -> tuple[str | None, int]:
    """A store's salt, and how many of its leading blocks hold nothing but tokens."""
    if event.lora_id is not None and event.lora_name is None:
        return None, 0  # Older releases number an adapter without naming it.
    salt = None
    for index, keys in enumerate(event.extra_keys or ()):
        rest: list[Any] = keys or []
        if rest and rest[0] == event.lora_name:
            rest = rest[1:]
        opens_prompt = index == 0 and event.parent_block_hash is None
        if opens_prompt and len(rest) == 1 and isinstance(rest[0], str):
            salt = rest[0]
        elif rest:
            return salt, index
    return salt, len(event.block_hashes)
