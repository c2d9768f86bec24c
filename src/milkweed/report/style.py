"""The page's figures share this style. page.js adds the colours of a light or a dark theme."""

from html import escape
from typing import Any

import plotly.graph_objects as go

from milkweed.base.console import printable

# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
ORANGE, BLUE, GREEN, PURPLE, GREY = "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#8d9691"
CLEAR, SHADE = "rgba(0,0,0,0)", "rgba(128,140,134,0.16)"
TIER_COLOURS = {"source": ORANGE, "peer": BLUE, "local": GREEN}
ACTIVITY_COLOURS = {"compute": GREEN, "communication": BLUE, "input": ORANGE, "other": GREY}
LABEL_LENGTH = 100
SECONDS = {"ticksuffix": " s", "hoverformat": ".3~r"}
SHARE = {"tickformat": ".0%", "range": [0, 1.02]}

# An axis cannot be zoomed unless its figure says so, since Reset undoes only the shared zoom.
AXIS = {"gridcolor": SHADE, "zeroline": False, "automargin": True, "linecolor": SHADE, "ticks": ""}
AXIS |= {"fixedrange": True}
THEME = go.layout.Template(
    layout={
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "margin": {"l": 8, "r": 20, "t": 10, "b": 8},
        "xaxis": AXIS | {"autotickangles": [0, 90], "ticks": "outside", "tickcolor": SHADE},
        "yaxis": AXIS | {"rangemode": "tozero", "ticklabelstandoff": 3},
        "showlegend": False,
        "hoverlabel": {"namelength": -1},
    }
)


def label(name: str, length: int = LABEL_LENGTH) -> str:
    """Returns a user's name as a label. It is escaped, because Plotly reads labels as markup."""
    name = printable(name)
    return escape(name if len(name) <= length else f"…{name[-length:]}", quote=False)


def new_figure(height: int = 230, **layout: Any) -> go.Figure:
    return go.Figure(layout={"template": THEME, "height": height, **layout})


def legend(figure: go.Figure) -> list[tuple[str, str]]:
    """Returns each series' name and colour. The page shows them as text, which wraps at any width."""
    return [(series.name, series.marker.color) for series in figure.data if series.showlegend]
