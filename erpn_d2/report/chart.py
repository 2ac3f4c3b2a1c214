"""SVG charts for the reports.

Matplotlib draws only the data and the axes; titles and legends are HTML. User-provided names are
therefore never subject to mathtext, to the legend's underscore rule or to missing glyphs.
Matplotlib is slow to import, so it is imported inside functions.
"""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .palette import GRID_COLOR, MUTED_TEXT_COLOR, TEXT_COLOR
from .rendering import encode_data_uri

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MAX_POINTS = 400
_MAX_POINTS_WITH_MARKERS = 12
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "erpn",  # deterministic element ids
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": TEXT_COLOR,
    "axes.labelcolor": MUTED_TEXT_COLOR,
    "axes.edgecolor": "#c3c8d0",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GRID_COLOR,
    "xtick.color": MUTED_TEXT_COLOR,
    "ytick.color": MUTED_TEXT_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
}


@dataclass
class Chart:
    """The input of the templates' `render_chart` macro."""

    title: str
    caption: str = ""
    legend: list[tuple[str, str]] = field(default_factory=list)  # (label, color)
    image_uri: str = ""  # set by `open_axes`

    @contextlib.contextmanager
    def open_axes(self, x_label: str, y_label: str, height: float = 3.0) -> Iterator["Axes"]:
        """Yield axes to plot on, and render them to `image_uri` on exit.

        Args:
            x_label, y_label: axis labels. They must not contain user-provided text.
            height: the figure height in inches.
        """
        from matplotlib import style
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]):  # overrides the user's matplotlibrc
            figure = Figure(figsize=(4.3, height))
            # Fixed margins, because a layout engine would render the figure twice.
            axes = figure.add_axes((0.18, 0.48 / height, 0.78, 1 - 0.58 / height))
            axes.set(xlabel=x_label, ylabel=y_label)
            yield axes
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", dpi=170, metadata={"Date": None, "Creator": None})
        self.image_uri = encode_data_uri("image/svg+xml", svg.getvalue())

    def plot_line(self, axes: "Axes", x: Any, y: Any, label: str, color: str, **style: Any) -> None:
        """Plot a curve and add it to the legend.

        A long curve is downsampled by averaging. Non-finite values leave gaps.
        """
        points = np.array([x, y], float)
        points[~np.isfinite(points)] = np.nan
        if len(x) > _MAX_POINTS:
            bin_edges = np.linspace(0, len(x), _MAX_POINTS + 1).astype(int)
            points = np.add.reduceat(points, bin_edges[:-1], axis=1) / np.diff(bin_edges)
        style.setdefault("marker", "o" if len(x) <= _MAX_POINTS_WITH_MARKERS else "")
        axes.plot(*points, color=color, **style)
        self.legend.append((label, color))


def format_log_axis(axis: "Axis") -> None:
    """Label a log-scale axis with plain numbers. Call it after plotting."""
    from matplotlib import ticker

    decade_count = np.ptp(np.log10(axis.get_view_interval()))
    subs = (1, 2, 5) if decade_count < 2.4 else (1,)
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=7))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def format_iteration_axis(axes: "Axes") -> None:
    """Use few integer ticks on the x axis, so that six-digit labels do not overlap."""
    axes.locator_params(axis="x", nbins=5, integer=True, min_n_ticks=1)
    axes.xaxis.set_major_formatter("{x:,.0f}")
