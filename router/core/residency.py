"""The blocks that a worker holds, as its heartbeats tell."""

from collections.abc import Container, Sequence

from warmroute.protos.heartbeat_pb2 import CPU, DISK, GPU, Heartbeat
from warmroute.router.core.digest_set import DigestSet


class StreamGap(Exception):
    """A heartbeat does not follow the last one, so a new snapshot is needed."""


def held_blocks(digests: Sequence[int], held: Container[int], known: int = 0) -> int:
    """How many leading blocks are held, given that the first `known` are.

    An engine evicts a block only after those that follow it, so a binary search is enough.
    """
    low, high = known, len(digests)
    if low == high or digests[low] not in held:
        return low
    low += 1
    while low < high:
        middle = (low + high) // 2
        if digests[middle] in held:
            low = middle + 1
        else:
            high = middle
    return low


def reusable_tokens(blocks: int, block_size: int, prompt_tokens: int) -> int:
    """An engine always computes a prompt's last token, since sampling needs its logits."""
    return min(blocks, max(prompt_tokens - 1, 0) // block_size) * block_size


class Residency:
    def __init__(self) -> None:
        self.tiers: dict[int, DigestSet] = {tier: DigestSet() for tier in (GPU, CPU, DISK)}
        self.blocks = self.tiers[GPU]
        # The slower tiers that have ever held anything, fastest first.
        self.offloaded: list[int] = []
        self._expected: tuple[int, int] | None = None

    def apply(self, heartbeat: Heartbeat) -> None:
        if heartbeat.snapshot:
            self.tiers = {tier: DigestSet() for tier in self.tiers}
            self.blocks = self.tiers[GPU]
        elif (heartbeat.epoch, heartbeat.sequence) != self._expected:
            self._expected = None
            raise StreamGap(f"heartbeat {heartbeat.sequence} does not follow the last one")
        self._expected = (heartbeat.epoch, heartbeat.sequence + 1)
        for change in heartbeat.changes:
            tier = change.tier
            self.tiers[tier].change(change.stored, change.removed)
            if tier != GPU and tier not in self.offloaded:
                self.offloaded = sorted((*self.offloaded, tier))

    def anywhere(self, digest: int) -> bool:
        return any(digest in tier for tier in self.tiers.values())
