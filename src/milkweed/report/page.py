"""Writes the report as one HTML file, which holds its scripts and asks nothing of the network."""

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from milkweed import __version__
from milkweed.base.console import printable
from milkweed.report import charts, linked_charts, style, wording
from milkweed.report.analysis import MOST_POINTS, Analysis, stacking
from milkweed.report.comparison import compare, left_the_source, spared
from milkweed.report.verdict import judge

# Each chart has a title, a unit, and a line for each of some fields of a sample.
RESOURCES = [
    ("GPUs", "%", {"gpu_busy": "busy"}),
    ("GPU memory", "GiB", {"gpu_memory": "used, a GPU"}),
    ("CPU", "%", {"cpu": "busy", "io_wait": "waiting for a disk"}),
    ("Memory", "GiB", {"memory": "used"}),
    ("Network", "MiB/s", {"network_in": "received", "network_out": "sent"}),
    ("Local disks", "MiB/s", {"disk_read": "read", "disk_written": "written"}),
]


def render(jobs: Sequence[Analysis]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": wording.size,
        "rate": wording.rate,
        "percent": wording.percent,
        "duration": wording.duration,
        "counted": wording.counted,
        "number": "{:,}".format,
        "printable": printable,
        "plain": _plain,
        "legend": style.legend,
        "stacking": stacking,
        "left_the_source": left_the_source,
        "spared": spared,
    }
    environment.globals |= {
        "charts": charts,
        "linked_charts": linked_charts,
        "judge": judge,
        "resource_charts": _resource_charts,
        "tier_titles": wording.TIER_TITLES,
    }
    return environment.get_template("page.html").render(
        jobs=jobs,
        comparison=compare(jobs) if len(jobs) > 1 else None,
        most_points=MOST_POINTS,
        plotly=get_plotlyjs(),
        version=__version__,
    )


def _plain(figure: go.Figure) -> object:
    return json.loads(figure.to_json())


def _resource_charts(job: Analysis) -> list[tuple[str, go.Figure]]:
    loads = job.resources
    return [
        (
            f"{title}, in {unit}",
            linked_charts.resource(job, {name: loads[key] for key, name in lines.items()}, unit),
        )
        for title, unit, lines in RESOURCES
        if lines.keys() <= loads.keys()
    ]
