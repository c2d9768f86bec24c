"""The page's figures. Plotly reads its labels as markup, so every name passes through `_label`."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go

from milkweed.base.console import printable
from milkweed.tracing.report.analysis import Analysis, Point
from milkweed.tracing.report.blocking import Blocking
from milkweed.tracing.report.comparison import Comparison
from milkweed.tracing.report.model import TIERS
from milkweed.tracing.report.resources import Load
from milkweed.tracing.report.savings import Savings
from milkweed.tracing.report.timelines import ACTIVITIES, Split
from milkweed.tracing.report.traffic import Traffic
from milkweed.tracing.report.wording import size

# Okabe and Ito's colours, which colour-blind readers can tell apart.
ORANGE, BLUE, GREEN, PURPLE, GREY = "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#a9b1ad"
INK, GRID = "#44504a", "#e8ece9"
TIER_COLOURS = {"source": ORANGE, "peer": BLUE, "local": GREEN}
TIER_TITLES = {"source": "the source", "peer": "a peer", "local": "this node"}
ACTIVITY_COLOURS = {"compute": GREEN, "communication": BLUE, "input": ORANGE, "other": GREY}
ACTIVITY_TITLES = {
    "compute": "computing",
    "communication": "communicating",
    "input": "waiting for input",
    "other": "other",
}
MOST_LANES = 8
MOST_ROWS = 128
MOST_EPOCHS = 24
LABEL_LENGTH = 100
SECONDS = {"ticksuffix": " s"}
SHARE = {"tickformat": ".0%", "range": [0, 1.02]}
MIB, GIB = 1 << 20, 1 << 30

AXIS = {"gridcolor": GRID, "zeroline": False, "automargin": True, "linecolor": GRID, "ticks": ""}
THEME = go.layout.Template(
    layout={
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "xaxis": AXIS,
        "yaxis": AXIS | {"rangemode": "tozero"},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1.02,
            "yanchor": "bottom",
            "traceorder": "normal",
            "itemsizing": "constant",
        },
        "hoverlabel": {"namelength": -1},
    }
)


def _label(name: str) -> str:
    name = printable(name)
    return escape(name if len(name) <= LABEL_LENGTH else f"…{name[-LABEL_LENGTH:]}", quote=False)


def _figure(height: int = 250, **layout: Any) -> go.Figure:
    return go.Figure(layout={"template": THEME, "height": height, **layout})


def _mark_epochs(figure: go.Figure, job: Analysis, titled: bool = False) -> None:
    for number, epoch in enumerate(
        job.pattern.epochs if len(job.pattern.epochs) <= MOST_EPOCHS else [], 1
    ):
        if number % 2 == 0:
            area = {"x0": epoch.start, "x1": epoch.end, "y0": 0, "y1": 1, "yref": "paper"}
            figure.add_shape(type="rect", fillcolor="#f1f4f2", line_width=0, layer="below", **area)
        if titled:
            text = f"epoch {number}" if len(job.pattern.epochs) <= 10 else str(number)
            place = {"x": (epoch.start + epoch.end) / 2, "y": 1, "yref": "paper"}
            figure.add_annotation(text=text, yanchor="bottom", showarrow=False, **place)


def reads(job: Analysis) -> go.Figure:
    """A lane for each reader, coloured by who served; or, for many, one lane coloured by reader."""
    lanes = len(job.readers)
    places = max(point.place for point in job.points) + 1
    marker: dict[str, Any] = {
        "size": float(np.clip(170 / len(job.points) ** 0.5, 2.5, 8)),
        "opacity": 0.85,
    }
    figure = _figure(
        max(260, min(90 * lanes, 640)) + 50,
        xaxis=SECONDS | {"showgrid": False},
        yaxis={"showgrid": False, "showticklabels": lanes <= MOST_LANES, "rangemode": "normal"},
        margin={"t": 24},
        legend={"y": -0.08, "yanchor": "top"},
        showlegend=lanes <= MOST_LANES,
    )

    def add(points: list[Point], heights: list[float], **style: Any) -> None:
        figure.add_scatter(
            x=np.array([point.time for point in points]),
            y=np.array(heights, np.float32),
            text=[_label(f"{job.readers[point.reader]}: {point.path}") for point in points],
            hovertemplate="%{text}<br>at %{x:.3f} s<extra></extra>",
            mode="markers",
            **style,
        )

    if lanes > MOST_LANES:
        scale = {"colorscale": "Viridis", "colorbar": {"title": job.noun, "thickness": 10}}
        marker |= {"color": [point.reader for point in job.points], **scale}
        add(job.points, [point.place for point in job.points], marker=marker)
    else:
        for number, tier in enumerate(TIERS):
            if points := [point for point in job.points if point.tier == number]:
                heights = [0.86 * ((p.place + 0.5) / places - 0.5) - p.reader for p in points]
                style = marker | {"color": TIER_COLOURS[tier]}
                add(points, heights, marker=style, name=f"served by {TIER_TITLES[tier]}")
        names = [_label(name) for name in job.readers]
        ticks = [-lane for lane in range(lanes)]
        figure.update_yaxes(tickvals=ticks, ticktext=names, range=[0.5 - lanes, 0.5])
        for lane in range(1, lanes):
            figure.add_hline(0.5 - lane, line={"color": GREY, "width": 1})
    _mark_epochs(figure, job, titled=True)
    return figure


def throughput(job: Analysis) -> go.Figure:
    figure = _figure(
        xaxis=SECONDS,
        yaxis={"title": "MiB/s"},
        hovermode="x unified",
        showlegend=True,
        barmode="stack",
        bargap=0,
    )
    for tier, rates in job.traffic.throughput.items():
        if any(rates):
            style = {"color": TIER_COLOURS[tier], "line_width": 0}
            heights = np.round(np.array(rates) / MIB, 3)
            figure.add_bar(x=job.traffic.times, y=heights, name=TIER_TITLES[tier], marker=style)
    _mark_epochs(figure, job)
    return figure


def request_sizes(traffic: Traffic) -> go.Figure:
    smallest, largest = min(traffic.request_sizes), max(traffic.request_sizes)
    powers = range(max(smallest.bit_length() - 3, 0), largest.bit_length() + 2)
    figure = _figure(xaxis={"title": "bytes returned, up to"}, yaxis={"title": "reads"})
    counts = [traffic.request_sizes.get(1 << power, 0) for power in powers]
    return figure.add_bar(x=[size(1 << power) for power in powers], y=counts, marker_color=BLUE)


def savings(found: Savings) -> go.Figure:
    unit, title = (GIB, "GiB") if found.by_size[-1].cache_bytes >= 2 * GIB else (MIB, "MiB")
    figure = _figure(
        xaxis={"title": f"cache on each node, {title}", "rangemode": "tozero"}, yaxis=SHARE
    )
    figure.add_scatter(
        x=[saving.cache_bytes / unit for saving in found.by_size],
        y=[saving.saved for saving in found.by_size],
        name="predicted",
        mode="lines+markers",
        line_color=GREEN,
    )
    if found.predicted:
        style = {"color": ORANGE, "size": 11, "symbol": "diamond"}
        at = min(found.predicted.cache_bytes, found.by_size[-1].cache_bytes) / unit
        figure.add_scatter(
            x=[at],
            y=[found.predicted.saved],
            name="at this run's size",
            mode="markers",
            marker=style,
        )
    return figure


def _heat(names: Sequence[str], times: list[float], rows: list[list[float]]) -> go.Figure:
    """Of many rows, those with the most in them."""
    shown = sorted(np.argsort([-sum(row) for row in rows])[:MOST_ROWS])
    figure = _figure(xaxis=SECONDS, yaxis={"type": "category", "autorange": "reversed"})
    return figure.add_heatmap(
        x=times,
        y=[_label(names[index]) for index in shown],
        z=[rows[index] for index in shown],
        zmin=0,
        zmax=1,
        ygap=2 if len(shown) <= 32 else 0,
        colorscale=[[0, "#fbf6f1"], [1, ORANGE]],
        colorbar={"tickformat": ".0%", "thickness": 10, "outlinewidth": 0},
        hovertemplate="%{y}: %{z:.0%} at %{x:.1f} s<extra></extra>",
    )


def blocked(job: Analysis, blocking: Blocking) -> go.Figure:
    return _heat(job.readers, blocking.times, blocking.over_time)


def split_by_rank(split: Split) -> go.Figure:
    figure = _figure(barmode="stack", xaxis=SHARE, yaxis={"autorange": "reversed"}, showlegend=True)
    names = [f"rank {rank.rank}" for rank in split.ranks]
    for activity in filter(split.share, ACTIVITIES):
        figure.add_bar(
            y=names,
            x=[rank.share(activity) for rank in split.ranks],
            orientation="h",
            name=ACTIVITY_TITLES[activity],
            marker_color=ACTIVITY_COLOURS[activity],
            texttemplate="%{x:.0%}",
            textposition="inside",
            textfont_color="white",
        )
    return figure


def split_over_time(split: Split) -> go.Figure:
    """The mean of the ranks, and a menu to choose one."""
    figure = _figure(barmode="stack", bargap=0, xaxis=SECONDS, yaxis=SHARE, showlegend=False)
    activities = list(filter(split.share, ACTIVITIES))
    choices: list[dict[str, Any]] = []
    for ranks in [split.ranks, *([rank] for rank in split.ranks[:MOST_ROWS])]:
        times = np.mean([rank.times for rank in ranks], axis=0).round(3).tolist()
        shares = [
            np.mean([rank.over_time[name] for rank in ranks], axis=0).round(3).tolist()
            for name in activities
        ]
        title = f"rank {ranks[0].rank}" if choices else "all ranks"
        choices.append({"label": title, "method": "restyle", "args": [{"x": [times], "y": shares}]})
        for name, heights in zip(activities, shares, strict=True) if ranks is split.ranks else []:
            style = {"color": ACTIVITY_COLOURS[name], "line_width": 0}
            figure.add_bar(x=times, y=heights, name=ACTIVITY_TITLES[name], marker=style)
    if len(split.ranks) > 1:
        place = {"x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom", "bgcolor": "white"}
        figure.update_layout(updatemenus=[{"buttons": choices, **place}])
    return figure


def resource(loads: dict[str, Load], unit: str) -> go.Figure:
    scale = {"%": 1, "GiB": GIB, "MiB/s": MIB}[unit]
    axis = {"title": unit, "range": [0, 102] if unit == "%" else None}
    figure = _figure(190, xaxis=SECONDS, yaxis=axis, hovermode="x unified", showlegend=True)
    for (name, load), colour in zip(loads.items(), (BLUE, PURPLE), strict=False):
        mode = "lines" if len(load.times) > 3 else "lines+markers"
        style = {"x": load.times, "mode": mode, "line_color": colour, "legendgroup": name}
        figure.add_scatter(y=np.array(load.mean) / scale, name=name, **style)
        if load.highest != load.mean:
            faint = {"line_dash": "dot", "line_width": 1, "showlegend": False}
            figure.add_scatter(
                y=np.array(load.highest) / scale, name=f"{name}, busiest node", **style, **faint
            )
    return figure


def run_times(jobs: Sequence[Analysis]) -> go.Figure:
    figure = _figure(
        barmode="stack", xaxis=SECONDS, yaxis={"type": "category", "autorange": "reversed"}
    )
    style = {"y": [_label(job.name) for job in jobs], "orientation": "h"}
    reading = [job.reading_seconds for job in jobs]
    figure.add_bar(x=reading, name="first read to last", marker_color=BLUE, **style)
    rest = [job.seconds - job.reading_seconds for job in jobs]
    return figure.add_bar(x=rest, name="before and after", marker_color=GREY, **style)


def scaling(comparison: Comparison) -> go.Figure:
    runs = sorted(comparison.runs, key=lambda run: run.nodes)
    nodes = [run.nodes for run in runs]
    figure = _figure(xaxis={"title": "nodes", "tickvals": nodes}, yaxis={"title": "speed-up"})
    ideal = [count / comparison.runs[0].nodes for count in nodes]
    figure.add_scatter(
        x=nodes, y=ideal, name="ideal", mode="lines", line={"color": GREY, "dash": "dash"}
    )
    return figure.add_scatter(
        x=nodes, y=[run.speedup for run in runs], name="measured", line_color=GREEN
    )
