"""What the dashboard shows. Its size follows the number of workers, not that of requests."""

from collections import Counter
from functools import lru_cache
from heapq import nlargest
from itertools import islice
from operator import attrgetter
from typing import Any

from warmroute.router.admin.leases import live_leases
from warmroute.router.diagnosis.journal import Entry, Journal
from warmroute.router.diagnosis.tally import MOMENT_S, MOMENTS, Moment, ttft_quantiles_s
from warmroute.router.diagnosis.verdict import verdict
from warmroute.router.fleet import Fleet

Object = dict[str, Any]

# The headline figures and the reasons are of this long.
WINDOW_S = 300
_ROWS = 8
_LISTED_REQUESTS = 10
# Prefixes are hot among this many of the latest requests.
_SAMPLED_REQUESTS = 1024
_LEAST_HOT_TOKENS = 64
_OFFER_FIELDS = "worker", "cached_tokens", "wait_s", "running_s", "room_s"


def snapshot(fleet: Fleet, journal: Journal, status: Object, now_s: float) -> Object:
    for model in status["models"]:
        views = fleet.pools[model["name"]].workers
        for worker in model["workers"]:
            view = views[worker["name"]]
            tokens = journal.worker_tokens.get((model["name"], worker["name"]), (0, 0))
            worker["prompt_tokens"], worker["cached_tokens"] = tokens
            worker["evicted_blocks"], worker["ejected"] = view.evicted_blocks, view.ejected
    for region in status.get("regions", ()):
        region["load"] = _load_abroad(fleet, region["name"], now_s)
    window = journal.timeline.since(now_s - WINDOW_S)
    requests: Counter[str] = Counter()
    missed_tokens: Counter[str] = Counter()
    for moment in window:
        requests.update(moment.requests)
        missed_tokens.update(moment.missed_tokens)
    # In a busy fleet the very latest are all still waiting.
    decided = (entry for entry in reversed(journal.recent) if entry.state != "queued")
    served = (entry for entry in reversed(journal.recent) if entry.state == "served")
    sample = next((entry for entry in served if entry.offers), None)
    return status | {
        "now_s": now_s,
        "moment_s": MOMENT_S,
        "window": _sums(window) | {"by_reason": requests, "missed_tokens": missed_tokens},
        "timeline": [
            _point(moment) if moment.number == now_s // MOMENT_S else _past_point(moment)
            for moment in journal.timeline.since(now_s - MOMENTS * MOMENT_S)
        ],
        "prefixes": _hot_prefixes(fleet, journal),
        "leases": _leases(fleet, now_s),
        "errands": _errands(fleet),
        "moves": list(islice(reversed(journal.moves), _ROWS)),
        "requests": [describe_request(entry, now_s) for entry in islice(decided, _LISTED_REQUESTS)],
        "sample": sample and describe_request(sample, now_s),
    }


def describe_request(entry: Entry, now_s: float) -> Object:
    names = (
        *("request_id", "tenant", "model", "state", "worker", "region"),
        *("prompt_tokens", "predicted_tokens", "cached_tokens", "placed_s", "ttft_s", "took_s"),
    )
    described: Object = {name: getattr(entry, name) for name in names}
    described["ago_s"] = now_s - entry.arrived_s
    described["offers"] = [dict(zip(_OFFER_FIELDS, each, strict=True)) for each in entry.offers]
    if (finding := entry.finding) and entry.worker:
        tokens = entry.predicted_tokens if entry.cached_tokens is None else entry.cached_tokens
        described["reason"], described["missed_tokens"] = verdict(finding, tokens)
        if finding.difference and described["reason"] == "message_changed":
            described["message"] = finding.difference.message
    return described


def _load_abroad(fleet: Fleet, name: str, now_s: float) -> Object | None:
    """From another region's summaries, if any is fresh."""
    views = (pool.dispatcher.scheduler.regions.get(name) for pool in fleet.pools.values())
    summaries = [view.summary for view in views if view and view.usable(now_s)]
    if not summaries:
        return None
    load: Object = {
        name: sum(map(attrgetter(name), summaries)) for name in ("workers", "queued", "in_flight")
    }
    fills = sum(summary.cache_fill * summary.workers for summary in summaries)
    return load | {"fill": fills / load["workers"]}


def _sums(moments: list[Moment]) -> Object:
    names = "prompt_tokens", "cached_tokens", "reusable_tokens"
    sums: Object = {name: sum(map(attrgetter(name), moments)) for name in names}
    sums["requests"] = sum(sum(moment.requests.values()) for moment in moments)
    sums["ttft_p50_s"], sums["ttft_p95_s"] = ttft_quantiles_s(moments, (0.5, 0.95))
    return sums


def _point(moment: Moment) -> Object:
    return _sums([moment]) | {"start_s": moment.number * MOMENT_S}


_past_point = lru_cache(maxsize=2 * MOMENTS)(_point)


def _hot_prefixes(fleet: Fleet, journal: Journal) -> list[Object]:
    sample = islice(reversed(journal.recent), _SAMPLED_REQUESTS)
    shared = attrgetter("shared_tokens", "shared_digest", "pool", "model", "tenant")
    counts = Counter(map(shared, sample))
    least = max(2, counts.total() // 100)
    hot = (key for key, count in counts.items() if count >= least and key[0] >= _LEAST_HOT_TOKENS)
    prefixes = []
    for key in nlargest(_ROWS, hot, key=lambda key: counts[key] * key[0]):
        tokens, digest, pool, model, tenant = key
        holders = [view.info.name for view in fleet.pools[pool].usable() if view.has([digest])]
        named = {"id": f"{digest:016x}"[:8], "model": model, "tenant": tenant, "pool": pool}
        prefixes.append(named | {"tokens": tokens, "requests": counts[key], "workers": holders})
    return prefixes


def _leases(fleet: Fleet, now_s: float) -> Object:
    pools = fleet.pools.values()
    live = [lease for pool in pools for lease in live_leases(pool, now_s)]
    largest = [
        {name: getattr(lease, name) for name in ("tenant", "worker", "tokens", "lifetime_s")}
        | {"left_s": lease.expires_s - now_s}
        for lease in nlargest(_ROWS, live, key=attrgetter("tokens"))
    ]
    return {
        "count": len(live),
        "denied": sum(pool.dispatcher.scheduler.leases.denied for pool in pools),
        "displaced": sum(pool.dispatcher.scheduler.leases.displaced for pool in pools),
        "largest": largest,
    }


def _errands(fleet: Fleet) -> Counter[str]:
    counts: Counter[str] = Counter()
    for pool in fleet.pools.values():
        for (reason, _), tally in pool.errands.items():
            counts[reason] += tally.count
    return counts
