"""Draws the figures that have no time axis: sizes, savings, shares by rank and comparisons."""

from collections.abc import Sequence

import plotly.graph_objects as go

from milkweed.report.analysis import Analysis
from milkweed.report.comparison import Comparison
from milkweed.report.phases import PHASES
from milkweed.report.savings import Savings
from milkweed.report.style import (
    ACTIVITY_COLOURS,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SECONDS,
    SHARE,
    label,
    new_figure,
)
from milkweed.report.timelines import ACTIVITIES, Split
from milkweed.report.traffic import Traffic
from milkweed.report.wording import ACTIVITY_TITLES, size

ROW_PIXELS, MOST_ROWS = 16, 128
RUN_NAME_LENGTH = 16  # In a narrow window, page.js cuts the names further.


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
    """Returns the saving for each size of cache, with the assumed memory and without any.

    The sizes are evenly spaced, since a run's own cache may be far larger than its dataset.
    """
    sizes = {"title": "cache on each node", "type": "category", "showgrid": False}
    figure = new_figure(260, xaxis=sizes, yaxis=SHARE)
    names = [size(saving.cache_bytes) for saving in found.by_size]
    style = {"showlegend": True, "hovertemplate": "%{x} a node: %{y:.0%} spared<extra></extra>"}
    if found.memory_bytes:
        shares = [saving.saved for saving in found.by_size]
        name = f"with --memory {size(found.memory_bytes)} as well"
        figure.add_scatter(x=names, y=shares, name=name, marker_color=BLUE, **style)
    alone = [saving.saved_without_memory for saving in found.by_size]
    figure.add_scatter(x=names, y=alone, name="the cache alone", marker_color=GREEN, **style)
    if job.cache_bytes is not None:
        figure.add_scatter(
            x=[size(job.cache_bytes)],
            y=[job.spared],
            name=f"this run: {job.cache_in_words}",
            mode="markers",
            marker={"color": ORANGE, "size": 11, "symbol": "diamond"},
            cliponaxis=False,
            **style,
        )
    return figure


def split_by_rank(split: Split) -> go.Figure:
    height = 50 + max(40 * min(len(split.ranks), 4), ROW_PIXELS * min(len(split.ranks), MOST_ROWS))
    figure = new_figure(
        height,
        barmode="stack",
        xaxis=SHARE,
        yaxis={"autorange": "reversed", "type": "category"},
        uniformtext={"minsize": 11, "mode": "hide"},
    )
    for activity in filter(split.share, ACTIVITIES):
        figure.add_bar(
            y=[label(rank.name, RUN_NAME_LENGTH) for rank in split.ranks],
            x=[rank.share(activity) for rank in split.ranks],
            meta={"combine": "bars", "readers": [rank.reader for rank in split.ranks]},
            orientation="h",
            name=ACTIVITY_TITLES[activity],
            showlegend=True,
            marker_color=ACTIVITY_COLOURS[activity],
            texttemplate="%{x:.0%}",
            textposition="inside",
            textangle=0,
            textfont_color="white",
            hovertemplate="%{y}: %{x:.0%} of the time",
        )
    return figure


def run_times(jobs: Sequence[Analysis]) -> go.Figure:
    places, names = list(range(len(jobs))), [label(job.name, RUN_NAME_LENGTH) for job in jobs]
    runs = {"tickvals": places, "ticktext": names, "autorange": "reversed"}
    height = 50 + 44 * len(jobs)
    figure = new_figure(height, barmode="stack", xaxis=SECONDS, yaxis=runs, meta={"runs": True})
    for number, (name, colour) in enumerate(zip(PHASES, (GREY, PURPLE, BLUE, GREEN), strict=True)):
        figure.add_bar(
            x=[job.phases[number].seconds for job in jobs],
            y=places,
            orientation="h",
            name=name,
            showlegend=True,
            marker_color=colour,
            hovertemplate="%{y}: %{x:.3~r} s",
        )
    return figure


def scaling(comparison: Comparison) -> go.Figure:
    """Returns the speed-ups. The scales are evenly spaced, so that their labels stay apart."""
    runs = sorted(comparison.runs, key=lambda run: run.scale)
    scales, units = [run.scale for run in runs], f"{comparison.unit}s"
    figure = new_figure(xaxis={"title": units, "type": "category"}, yaxis={"title": "speed-up"})
    hover = f"%{{x}} {units}: %{{y:.2f}} times as fast"
    style = {"x": scales, "hovertemplate": hover, "showlegend": True}
    ideal = [scale / comparison.runs[0].scale for scale in scales]
    figure.add_scatter(y=ideal, name="ideal", marker_color=GREY, line_dash="dash", **style)
    measured = [run.speedup for run in runs]
    return figure.add_scatter(y=measured, name="measured", marker_color=GREEN, **style)
