"""Which prefixes the fleet has promised to keep, where, and until when.

Each worker has a budget for leases, and each tenant a part of all the budgets. Blocks that several
leases share count once. Past a budget, the leases that save least for each block give way.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import log2

from warmroute.router.core.job import Job, Mark
from warmroute.router.core.rates import Rates
from warmroute.router.core.residency import reusable_tokens
from warmroute.router.core.spans import MAX_PROMPT_BLOCKS, longest_shared
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView


@dataclass(eq=False, slots=True)
class Lease:
    job: Job
    tokens: int
    lifetime_s: float
    name: str | None
    used_s: float
    expires_s: float
    view: WorkerView
    digests: Sequence[int]
    uses: int = 1
    # If it is lost, it is not computed again before then.
    rewarm_at_s: float = 0.0

    @property
    def tenant(self) -> str:
        return self.job.share.tenant

    @property
    def worker(self) -> str:
        return self.view.info.name

    @property
    def key(self) -> str | int:
        return self.name or self.digests[-1]

    def opens(self, digests: Sequence[int]) -> bool:
        """Whether a prompt starts with this prefix."""
        blocks = len(self.digests)
        return blocks <= len(digests) and digests[blocks - 1] == self.digests[-1]


class Leases:
    def __init__(self, rates: Rates) -> None:
        self.denied = 0
        self.displaced = 0
        # The sum of the workers' budgets.
        self.budget_tokens = 0
        self._rates = rates
        self._by_key: dict[str | int, Lease] = {}
        self._on: dict[WorkerView, dict[Lease, None]] = defaultdict(dict)
        self._tenant_tokens: Counter[str] = Counter()
        self._prompt_tokens: Counter[WorkerView] = Counter()

    def __len__(self) -> int:
        return len(self._by_key)

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_key.values()))

    def on(self, view: WorkerView) -> Iterable[Lease]:
        return self._on.get(view, ())

    def use(self, ticket: Ticket, view: WorkerView, now_s: float) -> list[Mark]:
        """A job has been placed: renew the leases that it hits, and grant what it asks for."""
        job, hit = ticket.job, self._renew(ticket, now_s)
        wanted = []
        for mark in job.marks:
            blocks = min(mark.tokens // view.block_size, len(ticket.digests))
            tokens = reusable_tokens(blocks, view.block_size, job.prompt_tokens)
            if job.content is not None and 0 < tokens <= view.lease_budget * view.block_size:
                wanted.append(
                    self._grant(job, Mark(tokens, mark.lifetime_s, mark.name), view, now_s)
                )
        # Agents mark every turn, so a conversation's longer prefix takes over from its last one.
        for old in hit:
            heirs = (
                new
                for new in wanted
                if not new.name and new.tokens > old.tokens and new.lifetime_s >= old.lifetime_s
            )
            same_conversation = old.job.home_key == job.home_key
            if same_conversation and not old.name and old not in wanted and self._holds(old):
                for heir in heirs:
                    heir.uses += old.uses
                    self._remove(old)
                    break
        if wanted:
            self._enforce(job, view, wanted, now_s)
        granted = [lease for lease in wanted if self._holds(lease)]
        self.denied += len(job.marks) - len(granted)
        leased = [len(lease.digests) for lease in hit + granted if lease in self.on(view)]
        view.count_leased(ticket, max(leased, default=0))
        return [Mark(lease.tokens, lease.lifetime_s, lease.name) for lease in granted]

    def end(self, key: str | int) -> None:
        if lease := self._by_key.get(key):
            self._remove(lease)

    def expire(self, now_s: float) -> None:
        for lease in self:
            if lease.expires_s <= now_s:
                self._remove(lease)

    def has_room(self, view: WorkerView, lease: Lease) -> bool:
        digests = view.digests(lease.job)[: lease.tokens // view.block_size]
        others = (other.digests for other in self.on(view))
        own_blocks = len(digests) - longest_shared(digests, others)
        return bool(digests) and view.leased_blocks + own_blocks <= view.lease_budget

    def move(self, lease: Lease, view: WorkerView) -> None:
        self._remove(lease)
        lease.view = view
        lease.digests = view.digests(lease.job)[: lease.tokens // view.block_size]
        if twin := self._by_key.get(lease.key):
            self._remove(twin)
        self._add(lease)

    def _holds(self, lease: Lease) -> bool:
        return self._by_key.get(lease.key) is lease

    def _renew(self, ticket: Ticket, now_s: float) -> list[Lease]:
        hit = []
        # A lease that is still cached makes its worker a holder, unless every worker has it.
        for view in dict.fromkeys((ticket.view, *ticket.holders)) if ticket.holders else self._on:
            if view is not None and (leases := self._on.get(view)):
                digests = view.digests(ticket.job)
                hit += [lease for lease in leases if lease.opens(digests)]
        for lease in hit:
            lease.used_s, lease.uses = now_s, lease.uses + 1
            if not lease.name and now_s < lease.expires_s:
                lease.expires_s = now_s + lease.lifetime_s
        return hit

    def _grant(self, job: Job, mark: Mark, view: WorkerView, now_s: float) -> Lease:
        digests = view.digests(job)[: mark.tokens // view.block_size]
        expires_s = now_s + mark.lifetime_s
        lease = Lease(job, mark.tokens, mark.lifetime_s, mark.name, now_s, expires_s, view, digests)
        if old := self._by_key.get(lease.key):
            lease.uses = old.uses
            if not mark.name and now_s < old.expires_s:
                old.lifetime_s = lease.lifetime_s = max(old.lifetime_s, mark.lifetime_s)
                old.expires_s = lease.expires_s = now_s + lease.lifetime_s
                if old.view is view or (old.view.usable and old.view.has(old.digests)):
                    return old
            self._remove(old)
        self._add(lease)
        return lease

    def _enforce(self, job: Job, view: WorkerView, new: list[Lease], now_s: float) -> None:
        tenant, most_tokens = job.share.tenant, job.share.leases * self.budget_tokens
        most_prompt_tokens = MAX_PROMPT_BLOCKS * view.capacity_blocks * view.block_size

        def saving(lease: Lease) -> tuple[bool, float]:
            # A prefix is less likely to return the longer it has been idle.
            returns = log2(1 + lease.uses) / (now_s - lease.used_s + lease.lifetime_s / 10 + 1e-9)
            return bool(lease.name), returns * self._rates.work(0, lease.tokens) / lease.tokens

        def shed(leases: Iterable[Lease], over: Callable[[], bool]) -> None:
            # Of equals the newest goes, so that a promise is not broken to make the same one.
            for lease in sorted(list(leases)[::-1], key=saving) if over() else ():
                self._remove(lease)
                self.displaced += lease not in new and now_s < lease.expires_s
                if not over():
                    return

        def tenant_is_over() -> bool:
            return self._tenant_tokens[tenant] > most_tokens

        def worker_is_over() -> bool:
            prompt_tokens = self._prompt_tokens[view]
            return view.leased_blocks > view.lease_budget or prompt_tokens > most_prompt_tokens

        if tenant_is_over() or worker_is_over():
            self.expire(now_s)
        if tenant_is_over():
            shed((lease for lease in self if lease.tenant == tenant), tenant_is_over)
        shed(self.on(view), worker_is_over)

    def _add(self, lease: Lease) -> None:
        self._count(lease, 1)
        self._by_key[lease.key] = lease
        self._on[lease.view][lease] = None

    def _remove(self, lease: Lease) -> None:
        del self._by_key[lease.key], self._on[lease.view][lease]
        self._count(lease, -1)

    def _count(self, lease: Lease, sign: int) -> None:
        view, tenant = lease.view, lease.tenant
        others = (other.digests for other in self.on(view) if other.tenant == tenant)
        blocks = sign * (len(lease.digests) - longest_shared(lease.digests, others))
        view.leased_blocks += blocks
        self._tenant_tokens[tenant] += blocks * (lease.tokens // len(lease.digests))
        self._prompt_tokens[view] += sign * lease.job.prompt_tokens
