"""The figures on the job's clock, which zoom together, and from which a reader can be hidden.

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
    BLUE,
    ORANGE,
    PURPLE,
    SECONDS,
    SHADE,
    TIER_COLOURS,
    label,
    new_figure,
)
from milkweed.report.wording import TIER_TITLES

MOST_EPOCHS = 24
NO_READER = -1  # of a node's samples, where the readers are not nodes or it is none of them
MIB, GIB = 1 << 20, 1 << 30


def _figure(height: int = 250, lanes: dict[str, Any] | None = None, **layout: Any) -> go.Figure:
    figure = new_figure(height, meta={"linked": True, "lanes": lanes}, **layout)
    return figure.update_xaxes(**SECONDS).update_yaxes(fixedrange=True)


def _lanes(job: Analysis, pixels: int) -> dict[str, Any]:
    """A lane for each reader that is shown, of at most that height."""
    return {"names": [label(name) for name in job.readers], "pixels": pixels}


def _mark_epochs(figure: go.Figure, job: Analysis, titled: bool = False) -> None:
    epochs = job.pattern.epochs if len(job.pattern.epochs) <= MOST_EPOCHS else []
    for number, epoch in enumerate(epochs, 1):
        if number % 2 == 0:
            area = {"x0": epoch.start, "x1": epoch.end, "y0": 0, "y1": 1, "yref": "paper"}
            figure.add_shape(type="rect", fillcolor=SHADE, line_width=0, layer="below", **area)
        if titled:
            text = f"epoch {number}" if len(epochs) <= 4 else str(number)
            place = {"x": (epoch.start + epoch.end) / 2, "y": 1, "yref": "paper"}
            figure.add_annotation(text=text, yanchor="bottom", showarrow=False, **place)


def reads(job: Analysis) -> go.Figure:
    """Within a lane, a dot's height is its item's place, and its colour says who served it."""
    places = max(point.place for point in job.points) + 1
    marker = {"size": float(np.clip(170 / len(job.points) ** 0.5, 2.5, 8)), "opacity": 0.85}
    figure = _figure(
        lanes=_lanes(job, 110),
        xaxis={"showgrid": False},
        margin={"t": 24},
        legend={"y": 0, "yref": "container", "yanchor": "bottom"},
        showlegend=True,
    )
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
            )
    _mark_epochs(figure, job, titled=True)
    return figure


def _rows(
    combine: str, readers: Sequence[int], rows: Sequence[Sequence[float | None]], unit: int = 1
) -> dict[str, Any]:
    scaled = [[value and float(f"{value / unit:.4g}") for value in row] for row in rows]
    return {"combine": combine, "readers": list(readers), "rows": scaled}


def throughput(job: Analysis) -> go.Figure:
    figure = _figure(
        yaxis={"title": "MiB/s"}, hovermode="x unified", showlegend=True, barmode="stack", bargap=0
    )
    for tier, rows in job.traffic.throughput_by_reader.items():
        if job.traffic.bytes_by_tier[tier]:
            figure.add_bar(
                x=job.traffic.times,
                meta=_rows("sum", range(len(rows)), rows, MIB),
                name=TIER_TITLES[tier],
                marker={"color": TIER_COLOURS[tier], "line_width": 0},
                hovertemplate="%{y:,.3~r} MiB/s",
            )
    _mark_epochs(figure, job)
    return figure


def blocked(job: Analysis, blocking: Blocking) -> go.Figure:
    return _figure(lanes=_lanes(job, 45)).add_heatmap(
        x=blocking.times,
        meta=_rows("rows", range(len(job.readers)), blocking.over_time),
        zmin=0,
        zmax=1,
        ygap=1,
        colorscale=[[0, "rgba(213,94,0,0.06)"], [1, ORANGE]],
        colorbar={"tickformat": ".0%", "thickness": 10, "outlinewidth": 0},
        hovertemplate="%{text}: blocked %{z:.0%} of the time, at %{x:.3~r} s<extra></extra>",
    )


def resource(job: Analysis, loads: dict[str, Load], unit: str) -> go.Figure:
    scale = {"%": 1, "GiB": GIB, "MiB/s": MIB}[unit]
    axis = {"title": unit, "range": [0, 102] if unit == "%" else None}
    figure = _figure(190, yaxis=axis, hovermode="x unified", showlegend=True)
    numbers = {name: number for number, name in enumerate(job.readers)}
    for (name, load), colour in zip(loads.items(), (BLUE, PURPLE), strict=False):
        owners = [numbers.get(node, NO_READER) for node in load.by_node]
        rows = _rows("mean", owners, list(load.by_node.values()), scale)
        style = {
            "x": load.times,
            "mode": "lines" if len(load.times) > 3 else "lines+markers",
            "connectgaps": True,
            "line_color": colour,
            "legendgroup": name,
            "hovertemplate": f"%{{y:,.3~r}} {unit}",
        }
        figure.add_scatter(meta=rows, name=name, **style)
        if load.highest != load.mean:
            faint = {"line_dash": "dot", "line_width": 1, "showlegend": False}
            highest = rows | {"combine": "highest"}
            figure.add_scatter(meta=highest, name=f"{name}, busiest node", **style, **faint)
    return figure
