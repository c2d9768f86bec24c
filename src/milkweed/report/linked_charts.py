"""Draws the figures over time, which share a range and a zoom, and from which a reader can be hidden.

A series' `meta` has each reader's part of it, and says how page.js is to combine those that are shown.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from milkweed.report.analysis import Analysis
from milkweed.report.blocking import Blocking
from milkweed.report.model import TIERS
from milkweed.report.resources import Load
from milkweed.report.style import (
    ACTIVITY_COLOURS,
    BLUE,
    ORANGE,
    PURPLE,
    SECONDS,
    SHADE,
    SHARE,
    TIER_COLOURS,
    label,
    new_figure,
)
from milkweed.report.timelines import ACTIVITIES, Split
from milkweed.report.wording import ACTIVITY_TITLES, TIER_TITLES

MOST_EPOCHS = 24
MIB, GIB = 1 << 20, 1 << 30


def _figure(job: Analysis, height: int = 200, lane: int | None = None, **layout: Any) -> go.Figure:
    """Returns an empty figure. With `lane`, each reader gets a lane of at most that many pixels."""
    epochs = job.pattern.epochs if len(job.pattern.epochs) <= MOST_EPOCHS else []
    times = [0, job.seconds, *((job.split.start, job.split.end) if job.split else ())]
    meta = {
        "whole": [min(times), max(times)],
        "epochs": [[epoch.start, epoch.end] for epoch in epochs],
        "lane": lane,
        "names": [label(name) for name in job.readers] if lane else [],
    }
    figure = new_figure(height, meta=meta, **layout)
    for epoch in epochs[1::2]:
        area = {"x0": epoch.start, "x1": epoch.end, "y0": 0, "y1": 1, "yref": "paper"}
        figure.add_shape(type="rect", fillcolor=SHADE, line_width=0, layer="below", **area)
    return figure.update_xaxes(**SECONDS, fixedrange=False, tickangle=0, showgrid=False)


def split_over_time(job: Analysis, split: Split) -> go.Figure:
    figure = _figure(job, barmode="stack", bargap=0, yaxis=SHARE, hovermode="x unified")
    readers = [rank.reader for rank in split.ranks]
    for activity in filter(split.share, ACTIVITIES):
        figure.add_bar(
            x=split.ranks[0].times,
            meta=_rows("mean", readers, [rank.over_time[activity] for rank in split.ranks]),
            name=ACTIVITY_TITLES[activity],
            showlegend=True,
            marker={"color": ACTIVITY_COLOURS[activity], "line_width": 0},
            hovertemplate="%{y:.0%} of the time",
        )
    return figure


def reads(job: Analysis) -> go.Figure:
    """Returns a dot for each read. Its height in its lane is its item's place."""
    places = max(point.place for point in job.points) + 1
    marker = {"size": float(np.clip(170 / len(job.points) ** 0.5, 2.5, 8)), "opacity": 0.85}
    figure = _figure(job, lane=90)
    for number, tier in enumerate(TIERS):
        if points := [point for point in job.points if point.tier == number]:
            figure.add_scatter(
                x=[point.time for point in points],
                y=[round(0.86 * (0.5 - (point.place + 0.5) / places), 4) for point in points],
                text=[label(f"{job.readers[point.reader]}: {point.path}") for point in points],
                meta={"combine": "dots", "readers": [point.reader for point in points]},
                hovertemplate="%{text}<br>at %{x:.3f} s<extra></extra>",
                mode="markers",
                marker=marker | {"color": TIER_COLOURS[tier]},
                name=f"served by {TIER_TITLES[tier]}",
                showlegend=True,
            )
    return figure


def _rows(
    combine: str,
    readers: Sequence[int | None],
    rows: Sequence[Sequence[float | None]],
    unit: int = 1,
) -> dict[str, Any]:
    """Returns a series' `meta`. A row whose reader is None is never hidden."""
    scaled = [[value and float(f"{value / unit:.4g}") for value in row] for row in rows]
    return {"combine": combine, "readers": list(readers), "rows": scaled}


def throughput(job: Analysis) -> go.Figure:
    figure = _figure(job, hovermode="x unified", barmode="stack", bargap=0)
    for tier, rows in job.traffic.throughput_by_reader.items():
        if job.traffic.bytes_by_tier[tier]:
            figure.add_bar(
                x=job.traffic.times,
                meta=_rows("sum", range(len(rows)), rows, MIB),
                name=TIER_TITLES[tier],
                showlegend=True,
                marker={"color": TIER_COLOURS[tier], "line_width": 0},
                hovertemplate="%{y:,.3~r} MiB/s",
            )
    return figure


def blocked(job: Analysis, blocking: Blocking) -> go.Figure:
    return _figure(job, lane=32).add_heatmap(
        x=blocking.times,
        meta=_rows("rows", range(len(job.readers)), blocking.over_time),
        zmin=0,
        zmax=1,
        ygap=1,
        colorscale=[[0, "rgba(213,94,0,0.06)"], [1, ORANGE]],
        showscale=False,
        hovertemplate="%{text}: blocked %{z:.0%} of the time, at %{x:.3~r} s<extra></extra>",
    )


def resource(job: Analysis, loads: dict[str, Load], unit: str) -> go.Figure:
    scale = {"%": 1, "GiB": GIB, "MiB/s": MIB}[unit]
    figure = _figure(job, 170, yaxis_range=[0, 102] if unit == "%" else None, hovermode="x unified")
    numbers = {name: number for number, name in enumerate(job.readers)}
    for (name, load), colour in zip(loads.items(), (BLUE, PURPLE), strict=False):
        owners = [numbers.get(node) for node in load.by_node]
        rows = _rows("mean", owners, list(load.by_node.values()), scale)
        style = {
            "x": load.times,
            "mode": "lines" if len(load.times) > 3 else "lines+markers",
            "connectgaps": True,
            "line_color": colour,
            "marker_color": colour,
            "hovertemplate": f"%{{y:,.3~r}} {unit}",
        }
        figure.add_scatter(meta=rows, name=name, showlegend=True, **style)
        if load.highest != load.mean:
            faint = {"line_dash": "dot", "line_width": 1}
            highest = rows | {"combine": "highest"}
            figure.add_scatter(meta=highest, name=f"{name}, busiest node", **style, **faint)
    return figure
