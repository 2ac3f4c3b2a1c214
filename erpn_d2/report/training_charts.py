"""Charts of a training run: losses, learning rate, SVM hyperparameters and anchor shapes.

`curves` is always the result of `read_curves`.
"""

from collections.abc import Mapping

import numpy as np

from .chart import Chart, format_iteration_axis, format_log_axis
from .metrics import EVALUATION_METRICS, is_loss
from .palette import TEXT_COLOR, get_color

_MAX_BOXES = 4000
_MAX_REFITS = 200


def build_training_charts(curves: Mapping[str, np.ndarray]) -> list[Chart]:
    """Plot the losses, the learning rate and the metrics of periodic evaluation."""
    loss_terms = sorted(name for name in curves if is_loss(name) and name != "total_loss")
    metrics = [name for name in EVALUATION_METRICS if len(curves.get(name, ())) > 1]
    charts = []
    for title, y_label, names in (
        ("Total loss", "loss", ["total_loss"]),
        ("Loss terms", "loss", loss_terms),
        ("Learning rate", "", ["lr"]),
        ("Evaluation during training", "%", metrics),
    ):
        if selected_curves := {name: curves[name] for name in names if name in curves}:
            charts.append(_plot_curves(title, y_label, selected_curves))
    return charts


def build_svm_charts(curves: Mapping[str, np.ndarray]) -> list[Chart]:
    """Plot the SVM's hyperparameters, fitness and score weight at each refit."""
    charts = []
    if "svm/C" in curves and "svm/gamma" in curves:
        c, gamma = curves["svm/C"], curves["svm/gamma"]
        _, c_rows, gamma_rows = np.intersect1d(c[:, 0], gamma[:, 0], return_indices=True)
        trajectory = _select_positive_pairs(np.stack([c[c_rows, 1], gamma[gamma_rows, 1]], axis=1))
        if len(trajectory):
            charts.append(_plot_hyperparameters(trajectory))
    for name, title, caption in (
        ("fitness", "Fitness", "The SVM's cross-validated accuracy at each refit."),
        ("weight", "Weight", "The SVM's weight in the proposal score; 0 disables it."),
    ):
        if f"svm/{name}" in curves:
            chart = _plot_curves(title, name, {name: curves[f"svm/{name}"]})
            chart.caption, chart.legend = f"{caption} {chart.caption}", []
            charts.append(chart)
    return charts


def build_anchor_charts(
    anchor_shapes: np.ndarray | None, box_sizes: np.ndarray | None
) -> list[Chart]:
    """Plot (A, 2) anchor and (N, 2) ground-truth widths and heights; either may be None."""
    anchors, boxes = _select_positive_pairs(anchor_shapes), _select_positive_pairs(box_sizes)
    if not len(anchors) and not len(boxes):
        return []
    title = "Anchor and box shapes" if len(boxes) else "Anchor shapes"
    chart = Chart(title if len(anchors) else "Box shapes", "In pixels of the network input.")
    if len(boxes) > _MAX_BOXES:
        chart.caption += f" A random sample of {_MAX_BOXES:,} of {len(boxes):,} boxes is plotted."
        boxes = boxes[np.random.default_rng(0).choice(len(boxes), _MAX_BOXES, replace=False)]
    with chart.open_axes("width", "height") as axes:
        if len(boxes):
            axes.plot(
                *boxes.T,
                "o",
                color=get_color(0),
                alpha=max(0.2, len(boxes) ** -0.15),
                markersize=3,
                markeredgewidth=0,
                rasterized=True,
            )
            chart.legend.append(("ground-truth boxes", get_color(0)))
        if len(anchors):
            axes.plot(*anchors.T, "D", color=get_color(1), markersize=5.5, markeredgecolor="white")
            chart.legend.append((f"anchor shapes ({len(anchors)})", get_color(1)))
        # Transposed points give both axes the same range.
        axes.update_datalim(np.concatenate([anchors, boxes])[:, ::-1])
        axes.set(xscale="log", yscale="log")
        format_log_axis(axes.xaxis)
        format_log_axis(axes.yaxis)
    return [chart]


def _plot_curves(title: str, y_label: str, curves: Mapping[str, np.ndarray]) -> Chart:
    chart = Chart(title)
    with chart.open_axes("iteration", y_label) as axes:
        for index, (name, curve) in enumerate(curves.items()):
            chart.plot_line(axes, curve[:, 0], curve[:, 1], name, get_color(index), zorder=3)
        format_iteration_axis(axes)
        values = np.concatenate([curve[:, 1] for curve in curves.values()])
        finite_values = values[np.isfinite(values)]
        if len(finite_values):
            y_max = finite_values.max()
            if y_label == "loss":  # one outlier would compress the rest of the curve
                y_max = min(y_max, 4 * np.percentile(finite_values, 90))
            axes.set_ylim(min(finite_values.min(), 0), 1.05 * y_max if y_max > 0 else None)
            if y_max < finite_values.max():
                chart.caption = "Outliers are clipped. "
        if len(finite_values) < len(values):
            chart.caption += "Gaps are non-finite values."
    return chart


def _plot_hyperparameters(trajectory: np.ndarray) -> Chart:
    """Plot the (refits, 2) `trajectory` of C and gamma."""
    chart = Chart("Hyperparameter trajectory", "The swarm's best C and gamma at each refit.")
    refit_count, (c, gamma) = len(trajectory), trajectory[-1]
    if refit_count > 1 and (trajectory == trajectory[0]).all():
        chart.caption += f" All {refit_count} refits selected the same values."
    rows = np.linspace(0, refit_count - 1, min(refit_count, _MAX_REFITS)).round().astype(int)
    with chart.open_axes("C", "gamma") as axes:
        chart.plot_line(
            axes, trajectory[rows, 0], trajectory[rows, 1], "refits", get_color(0), marker="o"
        )
        chart.plot_line(
            axes,
            trajectory[:1, 0],
            trajectory[:1, 1],
            "first",
            TEXT_COLOR,
            markersize=13,
            markerfacecolor="none",
        )
        last_label = f"last: C {c:.4g}, gamma {gamma:.3g}"
        chart.plot_line(axes, [c], [gamma], last_label, get_color(1), markersize=8)
        # A wider range keeps nearly constant values from getting identical tick labels.
        axes.update_datalim([trajectory[-1] / 2, trajectory[-1] * 2])
        axes.set(xscale="log", yscale="log")
        format_log_axis(axes.xaxis)
        format_log_axis(axes.yaxis)
    return chart


def _select_positive_pairs(pairs: np.ndarray | None) -> np.ndarray:
    """Return the rows of (N, 2) `pairs` that can be plotted on log-scale axes."""
    pairs = np.empty((0, 2)) if pairs is None else np.asarray(pairs).reshape(-1, 2)
    return pairs[(np.isfinite(pairs) & (pairs > 0)).all(axis=1)]
