"""What the page's figures share. page.js adds the colours that follow a light or a dark theme."""

from html import escape
from typing import Any

import plotly.graph_objects as go

from milkweed.base.console import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
ORANGE, BLUE, GREEN, PURPLE, GREY = "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#8d9691"
CLEAR, SHADE = "rgba(0,0,0,0)", "rgba(128,140,134,0.16)"
TIER_COLOURS = {"source": ORANGE, "peer": BLUE, "local": GREEN}
MOST_ROWS = 128
LABEL_LENGTH = 100
SECONDS = {"ticksuffix": " s", "hoverformat": ".3~r"}
SHARE = {"tickformat": ".0%", "range": [0, 1.02]}

AXIS = {"gridcolor": SHADE, "zeroline": False, "automargin": True, "linecolor": SHADE, "ticks": ""}
THEME = go.layout.Template(
    layout={
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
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


def label(name: str, length: int = LABEL_LENGTH) -> str:
    """Plotly reads its labels as markup, so every name passes through this."""
    name = printable(name)
    return escape(name if len(name) <= length else f"…{name[-length:]}", quote=False)


def new_figure(height: int = 250, **layout: Any) -> go.Figure:
    return go.Figure(layout={"template": THEME, "height": height, **layout})
