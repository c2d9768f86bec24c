"""Draws the README's plot from docs/performance.md. Needs Chromium and the `test` extra."""

import re
import sys
import tempfile
from pathlib import Path

import plotly.graph_objects as graphs

DOCS = Path(__file__).parent.parent / "docs"
MODEL = r"\| [\d.]+, ([\d.]+) \| [\d.]+, ([\d.]+) \|$"
BARS = {  # what finds the seconds without milkweed and with it
    "A later epoch of AlexNet": rf"^\| AlexNet {MODEL}",
    "of ResNet-18": rf"^\| ResNet-18 {MODEL}",
    "of VGG19, which never waits": rf"^\| VGG19 {MODEL}",
    "Loading GPT-2, cold": r"## Weights[\s\S]*?no cache \| ([\d.]+)[\s\S]*?cold \| ([\d.]+)",
    "Importing PyTorch, in a later job": (
        r"## Environments[\s\S]*?no cache \| ([\d.]+)[\s\S]*?empty disks \| ([\d.]+)"
    ),
}


def figure():
    page = (DOCS / "performance.md").read_text()
    pairs = [[*map(float, re.search(each, page, re.M).groups())] for each in BARS.values()]
    plot = graphs.Figure(layout={"template": "plotly_white", "font_size": 14})
    for index, (name, colour) in enumerate([("no cache", "#a9b1ad"), ("milkweed", "#009e73")]):
        plot.add_bar(
            name=name,
            y=list(BARS),
            x=[pair[index] / pair[0] for pair in pairs],
            text=[f"{pair[index]:.1f} s" for pair in pairs],
            textposition="outside",
            orientation="h",
            marker_color=colour,
        )
    return plot.update_layout(
        xaxis={"title": "time, on four simulated nodes", "tickformat": ".0%", "range": [0, 1.12]},
        yaxis={"autorange": "reversed", "ticksuffix": " "},
        legend={"orientation": "h", "y": 1.1},
        margin={"t": 10, "r": 10, "b": 10},
    )


if __name__ == "__main__":
    sys.path.insert(0, str(DOCS.parent / "tests"))
    from browsers import Browser

    browser = Browser("chromium")
    with browser.driver as driver, tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "plot.html")
        figure().write_html(page, config={"staticPlot": True}, default_height=360)
        browser.open(page, width=860)
        driver.find_element("css selector", ".main-svg").screenshot(f"{DOCS}/images/time-saved.png")
