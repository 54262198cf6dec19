"""The results of one load test, arranged once for the table, the JSON and the report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from warmroute.benchmarks.knee import KNEE_IN_SLO, Knee
from warmroute.benchmarks.policies import ENTRIES
from warmroute.benchmarks.results import Summary

OURS = "warmroute"


def format_seconds(time_s: float) -> str:
    return f"{time_s:.0f}" if time_s >= 100 else f"{time_s:#.3g}".rstrip(".")


class Figure(NamedTuple):
    field: str
    heading: str
    format: Callable[[float], str]
    best: Callable[[list[float]], float] = min

    def of(self, summary: Summary) -> float | None:
        value: float | None = getattr(summary, self.field)
        return value

    def text(self, summary: Summary) -> str:
        value = self.of(summary)
        return "-" if value is None else self.format(value)


FIGURES = (
    Figure("hit_share", "Hit share", "{:.3f}".format, max),
    Figure("ttft_mean_s", "TTFT mean, s", format_seconds),
    Figure("ttft_p50_s", "TTFT p50, s", format_seconds),
    Figure("ttft_p90_s", "TTFT p90, s", format_seconds),
    Figure("ttft_p99_s", "TTFT p99, s", format_seconds),
    Figure("tpot_mean_s", "TPOT mean, ms", lambda time_s: f"{1000 * time_s:.1f}"),
    Figure("in_slo", "In SLO", "{:.1%}".format, max),
    Figure("failed", "Failed", "{:,}".format),
)


class Row(NamedTuple):
    kind: Literal["ours", "best", "other", "ratio", "floor"]
    label: str
    cells: list[str]


@dataclass(frozen=True)
class Findings:
    workload: str
    # What ran, and on what.
    setting: str
    simulated: bool
    summaries: Sequence[Summary]
    floor: Summary
    notes: Sequence[str]
    peer_knee: Knee | None = None
    our_knee: Knee | None = None

    @property
    def title(self) -> str:
        return f"{self.workload}: {'simulated' if self.simulated else 'measured live'}"

    @property
    def speeds(self) -> list[float]:
        return sorted({summary.speed for summary in self.summaries})

    def at(self, speed: float) -> list[Summary]:
        """Quickest first."""
        return sorted((s for s in self.summaries if s.speed == speed), key=lambda s: s.ttft_mean_s)

    def peers_at(self, speed: float) -> list[Summary]:
        """The best peer, which is the one with the lowest mean TTFT, comes first."""
        return [s for s in self.at(speed) if self.simulated and ENTRIES[s.policy].peer]

    def rows(self, speed: float) -> Iterator[Row]:
        peers, ours = self.peers_at(speed), None
        for summary in self.at(speed):
            cells = [figure.text(summary) for figure in FIGURES]
            if summary.policy == OURS:
                ours = summary
                yield Row("ours", OURS, cells)
            else:
                yield Row("best" if summary in peers[:1] else "other", summary.policy, cells)
        if ours and peers:
            yield Row("ratio", f"{OURS} / {peers[0].policy}", _ratios(ours, peers[:1]))
        if ours and peers[1:]:
            yield Row("ratio", f"{OURS} / best in column", _ratios(ours, peers))
        cells = [f.text(self.floor) if self.knows_floor(f) else "-" for f in FIGURES]
        yield Row("floor", "floor", cells)

    def knows_floor(self, figure: Figure) -> bool:
        """A live server's speed is unknown, but not the hit share that it could reach."""
        return self.simulated or figure.field == "hit_share"

    def remarks(self) -> Iterator[str]:
        if peer := self.peer_knee:
            yield (
                f"Knee: the best peer, {peer.policy}, keeps {KNEE_IN_SLO:.0%} in SLO "
                f"up to speed {peer.speed:g}."
            )
            if our := self.our_knee:
                times = our.speed / peer.speed
                yield f"{OURS} keeps it up to speed {our.speed:g}, or {times:.2f}x the knee."
        yield "The floor is an unloaded engine with an unlimited cache."
        yield from self.notes

    def records(self) -> list[dict[str, Any]]:
        shared = {
            "workload": self.workload,
            "simulated": self.simulated,
            "floor_hit_share": self.floor.hit_share,
            "floor_ttft_mean_s": self.floor.ttft_mean_s if self.simulated else None,
        }
        if self.peer_knee:
            shared["peer_knee"] = asdict(self.peer_knee)
            shared["warmroute_knee"] = self.our_knee and asdict(self.our_knee)
        return [asdict(summary) | shared for summary in self.summaries]


def _ratios(ours: Summary, peers: Sequence[Summary]) -> list[str]:
    cells = []
    for figure in FIGURES:
        own = figure.of(ours)
        theirs = [value for peer in peers if (value := figure.of(peer)) is not None]
        best = figure.best(theirs) if theirs else None
        cells.append(f"{own / best:.2f}x" if own is not None and best else "-")
    return cells
