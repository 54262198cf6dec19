"""Which prefixes the fleet has promised to keep, where, and until when.

Each worker has a budget for leases, and each tenant a part of all the budgets. Blocks that several
leases share count once. Past a budget, the leases that save least for each block give way.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import log2

from warmroute.router.core.errands import Wish
from warmroute.router.core.job import Job, Mark
from warmroute.router.core.rates import Rates
from warmroute.router.core.residency import reusable_tokens
from warmroute.router.core.spans import MAX_PROMPT_BLOCKS, longest_shared
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# The fleet counts as crowded for this long after a conversation's lease has found no room.
_CROWDED_S = 300.0


@dataclass(eq=False, slots=True)
class Lease:
    job: Job
    tokens: int
    lifetime_s: float
    name: str | None
    used_s: float
    expires_s: float
    view: WorkerView
    digests: Sequence[int] = ()
    # That of `digests`. A worker can restart with another.
    block_size: int = 1
    uses: int = 1
    # It holds a later turn of a conversation, and no other conversation has used it.
    rolling: bool = False
    # The last attempt to bring it back, the number in a row, and the time of the next.
    wish: Wish | None = None
    tries: int = 0
    rewarm_at_s: float = 0.0
    # Another scheduler granted it, so its place in the order of eviction is unknown until a touch.
    unranked: bool = False

    @property
    def tenant(self) -> str:
        return self.job.share.tenant

    @property
    def worker(self) -> str:
        return self.view.info.name

    @property
    def key(self) -> str | int:
        return self.name or self.digests[-1]

    @property
    def anchor(self) -> int:
        """Its last block at a power of two, so that a prompt finds its leases in a few look-ups."""
        return self.digests[(1 << (len(self.digests).bit_length() - 1)) - 1]

    def opens(self, digests: Sequence[int]) -> bool:
        """Whether a prompt starts with this prefix."""
        blocks = len(self.digests)
        return blocks <= len(digests) and digests[blocks - 1] == self.digests[-1]

    def yields(self, now_s: float) -> bool:
        """When conversations ask for more than there is, upkeep for one only takes from another."""
        return self.rolling and now_s < self.view.crowded_until_s

    def digests_on(self, view: WorkerView) -> Sequence[int]:
        return view.digests(self.job)[: self.tokens // view.block_size]

    def assign(self, view: WorkerView) -> None:
        self.view, self.digests, self.block_size = view, self.digests_on(view), view.block_size


class Leases:
    def __init__(self, rates: Rates) -> None:
        # Marks that got no lease, and leases that gave way before their time.
        self.denied = 0
        self.displaced = 0
        # The workers in service.
        self._views: Sequence[WorkerView] = ()
        self._rates = rates
        self._by_key: dict[str | int, Lease] = {}
        self._by_anchor: dict[int, dict[Lease, None]] = {}
        self._on: dict[WorkerView, dict[Lease, None]] = {}
        self._tenant_tokens: Counter[str] = Counter()
        self._prompt_tokens: Counter[WorkerView] = Counter()

    def __len__(self) -> int:
        return len(self._by_key)

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_key.values()))

    def __contains__(self, lease: Lease) -> bool:
        return self._by_key.get(lease.key) is lease

    def on(self, view: WorkerView) -> Iterable[Lease]:
        return self._on.get(view, ())

    def opening(self, digests: Sequence[int]) -> Iterator[Lease]:
        """The leases that a prompt starts with."""
        for power in range(len(digests).bit_length()):
            near = self._by_anchor.get(digests[(1 << power) - 1], ())
            yield from (lease for lease in near if lease.opens(digests))

    def promised_tokens(self, job: Job, now_s: float) -> int:
        """How much of a prompt must hit. A conversation's lease is left to the usual costs."""
        hit = self._hit_by(job) if self._by_key else ()
        return max((h.tokens for h in hit if not h.rolling and now_s < h.expires_s), default=0)

    def regroup(self, views: Sequence[WorkerView]) -> None:
        """A worker may have come back with a smaller cache, or with blocks of another size."""
        self._views = views
        for view in views:
            leases = sorted(self.on(view), key=lambda lease: not lease.name)
            if self._is_over(view) or any(old.block_size != view.block_size for old in leases):
                for lease in leases:
                    self._drop(lease)
                for lease in leases:
                    self._rehouse(lease, (view, *views))

    def use(self, ticket: Ticket, view: WorkerView, continued: bool, now_s: float) -> list[Mark]:
        """A job has been placed: renew the leases that it hits, and grant what it asks for."""
        job = ticket.job
        own = self._hit_by(job)
        for lease in own:
            lease.used_s, lease.uses = now_s, lease.uses + 1
            lease.rolling &= lease.job.home_key == job.home_key
            if not lease.name and now_s < lease.expires_s:
                lease.expires_s = now_s + lease.lifetime_s
        granted: list[Lease] = []
        for mark in sorted(job.marks, key=lambda mark: mark.tokens):
            # Agents mark every turn, so a conversation's longer prefix takes over from its last.
            earlier = [old for old in own if old.job.home_key == job.home_key]
            earlier = [old for old in earlier if old in self and old not in granted]
            rolling = continued and mark.tokens >= ticket.cached_tokens + view.block_size
            if new := self._grant(job, mark, rolling, view, earlier, granted, now_s):
                granted.append(new)
            else:
                self.denied += 1
        here = [len(lease.digests) for lease in own + granted if lease in self.on(view)]
        view.count_leased(ticket, max(here, default=0))
        return [Mark(lease.tokens, lease.lifetime_s, lease.name) for lease in granted]

    def restore(self, lease: Lease) -> None:
        """Take over another scheduler's lease, on its worker or on any that has room."""
        lease.unranked = True
        self._rehouse(lease, (lease.view, *self._views))

    def end(self, key: str | int) -> None:
        if lease := self._by_key.get(key):
            self._drop(lease)

    def displace(self, lease: Lease) -> None:
        self._drop(lease)
        self.displaced += 1

    def expire(self, now_s: float) -> None:
        for lease in self:
            if lease.expires_s <= now_s:
                self._drop(lease)

    def has_room(self, view: WorkerView, lease: Lease) -> bool:
        if lease in self.on(view):
            return True
        digests = lease.digests_on(view)
        own_blocks = len(digests) - self._shared_blocks(digests, lease.tenant, view)
        return bool(digests) and not self._is_over(view, own_blocks, lease.job.prompt_tokens)

    def move(self, lease: Lease, view: WorkerView) -> None:
        self._remove(lease)
        self._settle(lease, view)

    def _rehouse(self, lease: Lease, views: Iterable[WorkerView]) -> None:
        """A lease that has lost its place is displaced only if none of `views` has room."""
        homes = (view for view in views if view.serves(lease.job) and not view.draining)
        if home := next((view for view in homes if self.has_room(view, lease)), None):
            self._settle(lease, home)
        else:
            self.displaced += 1

    def _settle(self, lease: Lease, view: WorkerView) -> None:
        lease.assign(view)
        # In blocks of another size it may be the same as another lease.
        if twin := self._by_key.get(lease.key):
            twin.lifetime_s = max(twin.lifetime_s, lease.lifetime_s)
            twin.expires_s = max(twin.expires_s, lease.expires_s)
        else:
            self._add(lease)

    def _hit_by(self, job: Job) -> list[Lease]:
        return [lease for digests in job.digests.values() for lease in self.opening(digests)]

    def _grant(
        self,
        job: Job,
        mark: Mark,
        rolling: bool,
        view: WorkerView,
        earlier: Sequence[Lease],
        spared: Sequence[Lease],
        now_s: float,
    ) -> Lease | None:
        blocks = min(mark.tokens // view.block_size, len(view.digests(job)))
        tokens = reusable_tokens(blocks, view.block_size, job.prompt_tokens)
        if job.content is None or not 0 < tokens <= view.lease_budget * view.block_size:
            return None
        # A worker that failed this request may still keep its prefix later.
        job = replace(job, avoid=frozenset()) if job.avoid else job
        lease = Lease(job, tokens, mark.lifetime_s, mark.name, now_s, now_s + mark.lifetime_s, view)
        lease.assign(view)
        lease.rolling = rolling and not mark.name
        twin = self._by_key.get(lease.key)
        if twin and not mark.name and now_s < twin.expires_s:
            twin.lifetime_s = max(twin.lifetime_s, mark.lifetime_s)
            twin.expires_s = now_s + twin.lifetime_s
            home = twin.view
            if home is view or (home.usable and not home.draining and home.has(twin.digests)):
                return twin
            lease.lifetime_s, lease.expires_s = twin.lifetime_s, twin.expires_s
            lease.rolling = twin.rolling
            return lease if self._admit(lease, [twin], spared, now_s) else twin
        replaced = [
            old
            for old in earlier
            if not (old.name or mark.name) and old.tokens < tokens
            if old.lifetime_s <= mark.lifetime_s
        ]
        replaced += [twin] if twin and twin not in replaced else []
        return lease if self._admit(lease, replaced, spared, now_s) else None

    def _admit(
        self, lease: Lease, replaced: Sequence[Lease], spared: Sequence[Lease], now_s: float
    ) -> bool:
        """Add a lease in place of others, and make room for it. If that fails, nothing changes."""
        view, tenant, held = lease.view, lease.tenant, self._tenant_tokens
        for old in replaced:
            self._remove(old)
            lease.uses = max(lease.uses, old.uses)
            lease.rolling |= not lease.name and (old.rolling or old.tokens < lease.tokens)
        self._add(lease)
        budget_tokens = sum(other.lease_budget * other.block_size for other in self._views)
        if lease.rolling and self._is_over(view) and 2 * held.total() > budget_tokens:
            for other in self._views:
                other.crowded_until_s = now_s + _CROWDED_S
        gone: list[Lease] = []

        def make_room(rivals: Iterable[Lease], over: Callable[[], bool]) -> bool:
            if over():
                for rival in self._weaker(lease, rivals, now_s):
                    # No tenant takes from one that has less.
                    fair = held[rival.tenant] >= held[tenant] or rival.expires_s <= now_s
                    if fair and rival not in spared:
                        self._remove(rival)
                        gone.append(rival)
                        if not over():
                            break
            return not over()

        most_tokens = lease.job.share.leases * budget_tokens
        fits = make_room(self.on(view), lambda: self._is_over(view))
        tenants = (other for other in self._by_key.values() if other.tenant == tenant)
        if fits and make_room(tenants, lambda: held[tenant] > most_tokens):
            for rival in gone:
                _call_off(rival)
                if now_s < rival.expires_s:
                    left = rival.job.share.leases * budget_tokens - held[rival.tenant]
                    movable = rival.tokens <= left and view.crowded_until_s <= now_s
                    self._rehouse(rival, self._views if movable else ())
            return True
        self._remove(lease)
        for old in (*replaced, *gone):
            self._add(old)
        return False

    def _weaker(self, lease: Lease, rivals: Iterable[Lease], now_s: float) -> list[Lease]:
        """Those that would give way to `lease`, the first to do so first."""

        def saving(other: Lease) -> float:
            # A prefix is less likely to return the longer it has been idle.
            returns = log2(1 + other.uses) / (now_s - other.used_s + other.lifetime_s / 10 + 1e-9)
            live = now_s < other.expires_s
            return live * returns * self._rates.work(0, other.tokens) / other.tokens

        # A promise is not broken to make much the same one, and a named one is never broken.
        bar = float("inf") if lease.name else saving(lease) / 2
        savings = {r: saving(r) for r in rivals if not r.name or r.expires_s <= now_s}
        return sorted((r for r in savings if savings[r] < bar), key=savings.__getitem__)

    def _is_over(self, view: WorkerView, more_blocks: int = 0, more_prompt_tokens: int = 0) -> bool:
        # A lease keeps its whole prompt alive, however little of it is leased.
        most_prompt_tokens = MAX_PROMPT_BLOCKS * view.capacity_blocks * view.block_size
        return (
            view.leased_blocks + more_blocks > view.lease_budget
            or self._prompt_tokens[view] + more_prompt_tokens > most_prompt_tokens
        )

    def _shared_blocks(self, digests: Sequence[int], tenant: str, view: WorkerView) -> int:
        others = (other.digests for other in self.on(view) if other.job.share.tenant == tenant)
        return longest_shared(digests, others)

    def _drop(self, lease: Lease) -> None:
        self._remove(lease)
        _call_off(lease)

    def _add(self, lease: Lease) -> None:
        self._count(lease, 1)
        self._by_key[lease.key] = lease
        self._by_anchor.setdefault(lease.anchor, {})[lease] = None
        self._on.setdefault(lease.view, {})[lease] = None

    def _remove(self, lease: Lease) -> None:
        anchor = lease.anchor
        del self._by_key[lease.key], self._by_anchor[anchor][lease], self._on[lease.view][lease]
        if not self._by_anchor[anchor]:
            del self._by_anchor[anchor]
        self._count(lease, -1)

    def _count(self, lease: Lease, sign: int) -> None:
        view, tenant = lease.view, lease.tenant
        blocks = sign * (len(lease.digests) - self._shared_blocks(lease.digests, tenant, view))
        view.leased_blocks += blocks
        self._tenant_tokens[tenant] += blocks * lease.block_size
        self._prompt_tokens[view] += sign * lease.job.prompt_tokens


def _call_off(lease: Lease) -> None:
    if lease.wish:
        lease.wish.over = True
