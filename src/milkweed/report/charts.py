"""The figures that stand alone: those of sizes, predictions, timelines and comparisons."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from milkweed.report.analysis import Analysis
from milkweed.report.comparison import Comparison
from milkweed.report.phases import PHASES
from milkweed.report.savings import Savings
from milkweed.report.style import (
    BLUE,
    GREEN,
    GREY,
    MOST_ROWS,
    ORANGE,
    PURPLE,
    SECONDS,
    SHARE,
    label,
    new_figure,
)
from milkweed.report.timelines import ACTIVITIES, Split
from milkweed.report.traffic import Traffic
from milkweed.report.wording import size

ACTIVITY_COLOURS = {"compute": GREEN, "communication": BLUE, "input": ORANGE, "other": GREY}
ACTIVITY_TITLES = {
    "compute": "computing",
    "communication": "communicating",
    "input": "waiting for input",
    "other": "other",
}
ROW_PIXELS = 14
RUN_NAME_LENGTH = 16  # page.js cuts them further in a narrow window


def request_sizes(traffic: Traffic) -> go.Figure:
    smallest, largest = min(traffic.request_sizes), max(traffic.request_sizes)
    powers = range(max(smallest.bit_length() - 3, 0), largest.bit_length() + 2)
    figure = new_figure(xaxis={"title": "bytes returned, up to"}, yaxis={"title": "reads"})
    return figure.add_bar(
        x=[size(1 << power) for power in powers],
        y=[traffic.request_sizes.get(1 << power, 0) for power in powers],
        marker_color=BLUE,
        hovertemplate="%{y:,} reads of up to %{x}<extra></extra>",
    )


def saved_bytes(job: Analysis, found: Savings) -> go.Figure:
    shares = [saving.saved for saving in found.by_size]
    return _by_size(found, SHARE, "%{y:.1%} spared", shares, 1 - job.source_share)


def saved_time(job: Analysis, found: Savings) -> go.Figure:
    times = [saving.seconds for saving in found.by_size]
    figure = _by_size(found, SECONDS, "%{y:.3~r} s", times, job.seconds)
    if not found.predicted:
        figure.add_hline(
            job.seconds, line={"color": ORANGE, "dash": "dot"}, annotation_text="this run"
        )
    return figure


def _by_size(
    found: Savings,
    axis: dict[str, Any],
    value: str,
    predicted: Sequence[float | None],
    measured: float,
) -> go.Figure:
    """The sizes are evenly spaced, since a run's own cache may be far larger than its dataset."""
    names = [size(saving.cache_bytes) for saving in found.by_size]
    places = list(range(len(names)))
    sizes = {"title": "cache on each node", "tickvals": places, "ticktext": names}
    figure = new_figure(xaxis=sizes, yaxis=axis, showlegend=True)
    hover = f"%{{text}} a node: {value}<extra></extra>"
    figure.add_scatter(
        x=places, y=predicted, text=names, name="predicted", line_color=GREEN, hovertemplate=hover
    )
    if found.predicted:
        own = found.by_size.index(found.predicted)
        figure.add_scatter(
            x=[own],
            y=[max(measured, 0)],
            text=[names[own]],
            name=f"this run, with {names[own]}",
            mode="markers",
            marker={"color": ORANGE, "size": 11, "symbol": "diamond"},
            hovertemplate=hover,
        )
    return figure


def split_by_rank(split: Split) -> go.Figure:
    height = max(250, ROW_PIXELS * min(len(split.ranks), MOST_ROWS) + 60)
    figure = new_figure(
        height, barmode="stack", xaxis=SHARE, yaxis={"autorange": "reversed"}, showlegend=True
    )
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
            hovertemplate="%{y}: %{x:.0%} of the time",
        )
    return figure


def split_over_time(split: Split) -> go.Figure:
    """The mean of the ranks, and a menu to choose one."""
    figure = new_figure(barmode="stack", bargap=0, xaxis=SECONDS, yaxis=SHARE, showlegend=False)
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
    figure.update_traces(hovertemplate="%{y:.0%} of the time, at %{x:.3~r} s")
    if len(split.ranks) > 1:
        place = {"x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}
        menu = {"buttons": choices, "bgcolor": "white", "font_color": "black"}
        figure.update_layout(updatemenus=[menu | place])
    return figure


def run_times(jobs: Sequence[Analysis]) -> go.Figure:
    places, names = list(range(len(jobs))), [label(job.name, RUN_NAME_LENGTH) for job in jobs]
    runs = {"tickvals": places, "ticktext": names, "autorange": "reversed"}
    figure = new_figure(barmode="stack", xaxis=SECONDS, yaxis=runs, meta={"runs": True})
    for number, (name, colour) in enumerate(zip(PHASES, (GREY, PURPLE, BLUE, GREEN), strict=True)):
        figure.add_bar(
            x=[job.phases[number].seconds for job in jobs],
            y=places,
            orientation="h",
            name=name,
            marker_color=colour,
            hovertemplate="%{y}: %{x:.3~r} s",
        )
    return figure


def scaling(comparison: Comparison) -> go.Figure:
    runs = sorted(comparison.runs, key=lambda run: run.scale)
    scales, units = [run.scale for run in runs], f"{comparison.unit}s"
    figure = new_figure(xaxis={"title": units, "tickvals": scales}, yaxis={"title": "speed-up"})
    style = {"x": scales, "hovertemplate": f"%{{x}} {units}: %{{y:.2f}} times as fast"}
    ideal = [scale / comparison.runs[0].scale for scale in scales]
    figure.add_scatter(
        y=ideal, name="ideal", mode="lines", line={"color": GREY, "dash": "dash"}, **style
    )
    return figure.add_scatter(
        y=[run.speedup for run in runs], name="measured", line_color=GREEN, **style
    )
