"""The report's plots. Two dozen lines cannot be told apart by colour, so most stay grey."""

import html
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from warmroute.benchmarks.findings import FIGURES, OURS, Figure, Findings
from warmroute.benchmarks.results import Summary

_OUR_COLOUR = "#0b63ce"
_LEADER_COLOURS = ("#d55e00", "#009e73", "#cc79a7", "#b88a00")
_GREY = "#b9c0c9"
_FLOOR_LINE = {"color": "#222", "dash": "dash", "width": 1}


def colours(findings: Findings) -> dict[str, str]:
    """Ours, and the others that lead at some speed or, failing that, at the highest."""
    ranks = []
    for speed in reversed(findings.speeds):
        # A variant that changed nothing would only hide its twin's line.
        distinct: dict[float, str] = {}
        for summary in findings.at(speed):
            if summary.policy != OURS:
                distinct.setdefault(summary.ttft_mean_s, summary.policy)
        ranks.append(list(distinct.values()))
    leaders = dict.fromkeys([*(policy for rank in ranks for policy in rank[:1]), *ranks[0][:3]])
    return {OURS: _OUR_COLOUR, **dict(zip(leaders, _LEADER_COLOURS, strict=False))}


def overview(findings: Findings) -> list[go.Figure]:
    """Each figure against load; or, when there is only one load, against policy."""
    shown = {figure.field: figure for figure in FIGURES}
    fields = ("ttft_mean_s", "ttft_p50_s", "ttft_p99_s", "tpot_mean_s", "hit_share", "in_slo")
    draw = _against_load if len(findings.speeds) > 1 else _against_policy
    return [draw(findings, shown[field]) for field in fields]


def per_worker(findings: Findings, speed: float) -> list[go.Figure]:
    summaries = [summary for summary in findings.at(speed) if summary.workers]
    if not summaries:
        return []
    titles = {
        "requests": "Requests",
        "prefill_tokens": "Tokens prefilled",
        "hit_share": "Hit share",
    }
    # A worker that a policy never used is missing from its summary.
    idle = {worker.worker: 0 for summary in findings.summaries for worker in summary.workers}
    palette, plots = colours(findings), []
    for field, title in titles.items():
        plot = _by_policy(f"{title}, one dot a worker", summaries)
        for summary in summaries:
            values = {} if field == "hit_share" else dict(idle)
            values |= {worker.worker: getattr(worker, field) for worker in summary.workers}
            plot.add_scatter(
                x=list(values.values()),
                y=[_text(summary.policy)] * len(values),
                text=list(map(_text, values)),
                cliponaxis=False,
                mode="markers",
                marker={"color": palette.get(summary.policy, "#77808c"), "size": 8, "opacity": 0.6},
                hovertemplate="%{text}: %{x}<extra></extra>",
            )
        share = field == "hit_share"
        plots.append(plot.update_xaxes(rangemode="tozero", tickformat=".0%" if share else "~s"))
    return plots


def _against_load(findings: Findings, figure: Figure) -> go.Figure:
    palette = colours(findings)
    plot = _plot(figure.heading, height=340)
    policies = dict.fromkeys(summary.policy for summary in findings.summaries)
    # Later lines are drawn on top.
    for policy in sorted(policies, key=lambda policy: (policy == OURS, policy in palette)):
        runs = [summary for summary in findings.summaries if summary.policy == policy]
        width = 3 if policy == OURS else 2 if policy in palette else 1
        plot.add_scatter(
            x=[run.speed for run in runs],
            y=[_value(figure, run) for run in runs],
            text=[f"{_text(policy)}: {figure.text(run)}" for run in runs],
            mode="lines+markers",
            line={"color": palette.get(policy, _GREY), "width": width},
            marker={"size": 3 + 2 * width},
            hovertemplate="%{text}<extra></extra>",
        )
    if (floor := _floor(findings, figure)) is not None:
        ends = [findings.speeds[0], findings.speeds[-1]]
        plot.add_scatter(x=ends, y=[floor, floor], mode="lines", line=_FLOOR_LINE, hoverinfo="skip")
    if findings.peer_knee:
        plot.add_vline(
            findings.peer_knee.speed,
            line={"dash": "dot", "width": 1},
            annotation_text="knee",
            annotation_position="top",
        )
    values = [value for run in findings.summaries if (value := figure.of(run))]
    if figure.best is min and values and max(values) > 6 * min(values):
        # Only 1, 2 and 5 of each decade, or the labels would run into each other.
        plot.update_yaxes(dtick="D2")
    return plot.update_xaxes(title="Speed", tickvals=findings.speeds).update_yaxes(_axis(figure))


def _against_policy(findings: Findings, figure: Figure) -> go.Figure:
    palette, summaries = colours(findings), findings.at(findings.speeds[0])
    plot = _by_policy(figure.heading, summaries)
    names = [_text(summary.policy) for summary in summaries]
    plot.add_scatter(
        x=[_value(figure, summary) for summary in summaries],
        y=names,
        text=[figure.text(summary) for summary in summaries],
        mode="markers",
        marker={"color": [palette.get(s.policy, "#77808c") for s in summaries], "size": 10},
        hovertemplate="%{y}: %{text}<extra></extra>",
    )
    if (floor := _floor(findings, figure)) is not None:
        plot.add_scatter(
            x=[floor] * len(names), y=names, mode="lines", line=_FLOOR_LINE, hoverinfo="skip"
        )
    return plot.update_xaxes(_axis(figure))


def _by_policy(title: str, summaries: Sequence[Summary]) -> go.Figure:
    plot = _plot(title, height=100 + 20 * len(summaries))
    return plot.update_yaxes(type="category", autorange="reversed", dtick=1, ticklabelstandoff=8)


def _plot(title: str, height: int) -> go.Figure:
    axis = {"gridcolor": "#e8ebef", "automargin": True, "zeroline": False}
    return go.Figure(
        layout={
            "template": "none",
            "title": {"text": title, "x": 0.02, "font": {"size": 15}},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "height": height,
            "margin": {"l": 50, "r": 20, "t": 40, "b": 40},
            "showlegend": False,
            "hovermode": "closest",
            "xaxis": axis,
            "yaxis": axis,
        }
    )


def _axis(figure: Figure) -> dict[str, Any]:
    if figure.best is max:
        return {"tickformat": ".1~%"}
    return {"type": "log", "minorloglabels": "complete"}


def _value(figure: Figure, summary: Summary) -> float | None:
    value = figure.of(summary)
    return 1000 * value if value and figure.heading.endswith(", ms") else value


def _floor(findings: Findings, figure: Figure) -> float | None:
    return _value(figure, findings.floor) if findings.knows_floor(figure) else None


def _text(name: str) -> str:
    """Plotly reads a little HTML in its labels."""
    return html.escape(name, quote=False)
