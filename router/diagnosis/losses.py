"""Tells why a prefix that has been seen before is not where its request went."""

from collections.abc import Iterable

from warmroute.protos.heartbeat_pb2 import EXACT
from warmroute.router.core.job import Placement
from warmroute.router.core.outline import Finding, Loss
from warmroute.router.core.view import WorkerView
from warmroute.router.diagnosis.history import Record


def cause_of_loss(
    placement: Placement,
    finding: Finding,
    previous: Record,
    last_view: WorkerView | None,
    offered_tokens: Iterable[int],
    now_s: float,
) -> Loss:
    """`previous` last used the prefix, on `last_view`. `offered_tokens` is how much of it each
    worker that was weighed has. The answer holds too if the engine has less than was predicted."""
    predicted_tokens = placement.predicted_cached_tokens
    if predicted_tokens < finding.seen_tokens:
        passed_up_tokens = max(offered_tokens, default=0) - predicted_tokens
        if 2 * passed_up_tokens >= finding.seen_tokens - predicted_tokens:
            return "load"
        if previous.worker is None:
            return "region"
        if last_view is None or _has_gone(last_view, previous):
            return "worker_lost"
        # It may hold more than its agent can tell.
        if last_view.knowledge != EXACT and previous.worker != placement.worker:
            return "load"
    elif previous.running:
        # It is bringing the prefix, and this request may overtake it.
        is_new = previous.finding.seen_tokens < finding.seen_tokens
        return "first_sight" if is_new else previous.finding.loss
    if 0 < previous.lifetime_s <= now_s - previous.placed_s:
        return "expired"
    return "too_short" if previous.outline.short_markers else "evicted"


def _has_gone(view: WorkerView, record: Record) -> bool:
    is_out = not view.usable or view.ejected or view.handed_over
    return is_out or view.usable_since_s > record.placed_s
