"""A copy of an engine's cache, kept from its events, with no I/O and no clock.

- The engine can hold several copies of a block, in each tier and each group of layers. A digest is
  resident in a tier while every group has a copy there.
- The mirror errs on one side: it may lack blocks that the engine has, and is then not `exact`.
  When events were missed, or show that it holds what the engine does not, it starts over.
- It is exact again once the engine has evicted a block that was stored after the last sign of
  unknown ones. Eviction takes the oldest first, so by then those have gone or been reported.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from warmroute.protos.heartbeat_pb2 import CPU, DISK, GPU, Tier
from warmroute.protos.relearn import RELEARN_SESSION
from warmroute.workers.events import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, Event
from warmroute.workers.naming import Names

# For each tier, the digests that became resident (True) or ceased to be (False).
Changes = dict[Tier, dict[int, bool]]

_TIERS = {None: GPU, "GPU": GPU, "CPU": CPU, "STORAGE": DISK, "DISK": DISK}
# In other kinds of layer, a cached prefix need not be one that a request can resume from.
_WHOLE_PREFIX_KINDS = {None, "full_attention", "mla_attention", "sink_full_attention"}
# A storage tier may never report a removal.
_MAX_OFFLOADED_BLOCKS = 1_000_000


class Unmirrorable(Exception):
    """This engine's events do not tell what a request would hit."""


def record(changes: dict[int, bool], digest: int, resident: bool) -> None:
    """Adds one change to a net change, in which a store and a removal cancel."""
    if changes.pop(digest, None) is None:
        changes[digest] = resident


class Mirror:
    def __init__(self, model: str, block_size: int, capacity_blocks: int) -> None:
        self._model = model
        self._block_size = block_size
        self._capacity_blocks = capacity_blocks
        self._groups: set[int] = set()
        # Counts the times that the mirror has started over.
        self.generation = 0
        # Whether the last batch stored part of a prompt. A reply stores a block at a time.
        self.prefilled = False
        self.start_over(exact=True)

    def start_over(self, *, exact: bool) -> None:
        """Forgets everything. `exact` says that the engine has done so too."""
        self.generation += 1
        self.exact = exact
        # The engine's hashes behind each resident digest: an adapter's can share one.
        self.resident: dict[Tier, Counter[int]] = defaultdict(Counter)
        self._names = Names(self._model, self._block_size)
        self._copies: dict[tuple[Tier, int], Counter[BlockHash]] = defaultdict(Counter)
        self._gpu_copies = 0
        self._reported: dict[Tier, dict[BlockHash, int]] = {GPU: {}}
        self._touched: dict[BlockHash, None] = {}
        # While not exact: the blocks stored since the last sign of unknown ones.
        self._fresh: set[BlockHash] = set()
        self._turned_over = False

    def apply(self, events: Iterable[Event]) -> Changes:
        """Takes one batch. If `generation` moves, the changes are from an empty mirror."""
        self.prefilled = False
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.start_over(exact=True)
            elif (tier := _TIERS.get(event.medium)) is None:
                continue
            elif isinstance(event, BlockRemoved):
                self._remove(event, tier)
            elif tier == GPU:
                self.prefilled |= len(event.block_hashes) > 1
                self._store(event)
            else:
                self._offload(event, tier)
        if self._gpu_copies > self._capacity_blocks:
            self.start_over(exact=False)
        changes = self._settle()
        if self._turned_over and not self._names.orphans:
            self.exact = True
            self._fresh.clear()
        return changes

    def _store(self, event: BlockStored) -> None:
        self._check_layout(event)
        hashes, parent, group = event.block_hashes, event.parent_block_hash, event.group_idx or 0
        # A hit is reported again from the root, so a store further down is a new copy even then.
        may_repeat = parent is None and event.session_id == RELEARN_SESSION
        if parent is None and not may_repeat and self._would_have_hit(hashes, group):
            self.start_over(exact=False)
        if group not in self._groups:
            self._groups.add(group)
            self._touched.update(dict.fromkeys(self._names.digests))

        copies = self._copies[GPU, group]
        for block in hashes:
            if not (may_repeat and block in copies):
                copies[block] += 1
                self._gpu_copies += 1
        self._touched.update(dict.fromkeys(hashes))
        if parent is not None and parent not in self._names.digests:
            self.exact = self._turned_over = False
            self._fresh.clear()
        elif not self.exact:
            # Of two copies, the one to be evicted may be the older.
            self._fresh.update(block for block in hashes if copies[block] == 1)
        self._touched.update(dict.fromkeys(self._names.learn(event)))

    def _check_layout(self, event: BlockStored) -> None:
        if event.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS:
            raise Unmirrorable(f"its model has {event.kv_cache_spec_kind} layers")
        size = self._block_size
        if event.block_size != size or len(event.token_ids) != size * len(event.block_hashes):
            raise Unmirrorable(f"its events are not in whole blocks of {size} tokens")

    def _would_have_hit(self, hashes: list[BlockHash], group: int) -> bool:
        # One block proves nothing: the engine recomputes a prompt's last block even on a hit.
        copies = self._copies[GPU, group]
        return len(hashes) > 1 and hashes[0] in copies and hashes[1] in copies

    def _offload(self, event: BlockStored, tier: Tier) -> None:
        # These stores can lack tokens and salts, so they only ever point at blocks already named.
        self._reported.setdefault(tier, {})
        copies = self._copies[tier, event.group_idx or 0]
        for block in event.block_hashes:
            if block in self._names.digests and len(copies) < _MAX_OFFLOADED_BLOCKS:
                copies[block] += 1
                self._touched[block] = None

    def _remove(self, event: BlockRemoved, tier: Tier) -> None:
        copies = self._copies[tier, event.group_idx or 0]
        for block in event.block_hashes:
            if block not in copies:
                continue
            self._gpu_copies -= tier == GPU
            copies[block] -= 1
            if not copies[block]:
                del copies[block]
                self._touched[block] = None
                self._turned_over |= tier == GPU and block in self._fresh

    def _settle(self) -> Changes:
        touched, self._touched = self._touched, {}
        changes = {tier: self._settle_tier(tier, touched) for tier in self._reported}
        for block in touched:
            if not any(block in copies for copies in self._copies.values()):
                self._names.forget(block)
                self._fresh.discard(block)
        return {tier: change for tier, change in changes.items() if change}

    def _settle_tier(self, tier: Tier, touched: Iterable[BlockHash]) -> dict[int, bool]:
        reported, resident = self._reported[tier], self.resident[tier]
        groups = [self._copies[tier, group] for group in self._groups]
        change: dict[int, bool] = {}
        for block in touched:
            if not all(block in copies for copies in groups):
                if (digest := reported.pop(block, None)) is not None:
                    resident[digest] -= 1
                    if not resident[digest]:
                        del resident[digest]
                        record(change, digest, False)
            elif block not in reported and (digest := self._names.digests.get(block)) is not None:
                reported[block] = digest
                resident[digest] += 1
                if resident[digest] == 1:
                    record(change, digest, True)
        return change
