"""Precision, recall and miss rate charts, for one model or several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..evaluation.matches import PROPOSAL_LIMITS, Matches
from ..evaluation.protocol import IOU_50_INDEX, IOU_75_INDEX, IOU_THRESHOLDS, RECALL_THRESHOLDS
from .chart import Chart, format_log_axis
from .palette import COLORS, TEXT_COLOR, get_color

_PERCENT_RANGE = (0, 103)


class _Curve(NamedTuple):
    label: str
    values: np.ndarray  # in percent
    color: str


def build_detection_charts(matches: Matches, precision: np.ndarray) -> list[Chart]:
    """Plot the mean and per-class curves of `precision`, from `matches.compute_precision()`."""
    gt_classes = np.unique(matches.gt_classes)
    if not len(matches.scores) or not len(gt_classes):
        return []
    curves = _get_iou_curves(precision[gt_classes].mean(axis=0))
    caption = "Mean over the classes. The legend shows each curve's AP."
    charts = [_plot_precision("Precision vs. recall", caption, matches.protocol, curves)]
    if len(gt_classes) > 1:
        precision_50 = precision[:, IOU_50_INDEX]
        ranked = gt_classes[np.argsort(-precision_50[gt_classes].mean(axis=1), kind="stable")]
        classes, caption = _select_classes(ranked.tolist(), "The legend shows each class's AP50.")
        curves = [
            _Curve(matches.class_names[class_index], precision_50[class_index], get_color(rank))
            for rank, class_index in enumerate(classes)
        ]
        charts.append(
            _plot_precision("Precision by class at IoU 0.50", caption, matches.protocol, curves)
        )
    return charts


def build_miss_rate_charts(miss_rate: Mapping[str, Any] | None) -> list[Chart]:
    """Plot the mean and per-class curves of `miss_rate`, from `summarize_miss_rates`."""
    if miss_rate is None:
        return []
    by_class = miss_rate["by_class"]
    names, caption = _select_classes(
        sorted(by_class, key=lambda name: by_class[name]["log_average"]),
        "The legend shows the log-average miss rate. Lower is better.",
    )
    entries = [(name, by_class[name], get_color(rank)) for rank, name in enumerate(names)]
    if len(by_class) > 1:
        entries.append(("mean over the classes", miss_rate, TEXT_COLOR))
    chart = Chart("Miss rate at IoU 0.50", caption)
    with chart.open_axes("false positives per image", "miss rate (%)") as axes:
        for name, entry, color in entries:
            label = f"{name}: {entry['log_average']:.1f}"
            chart.plot_line(axes, miss_rate["fppi"], entry["curve"], label, color, clip_on=False)
        axes.set(xscale="log", ylim=_PERCENT_RANGE)
        format_log_axis(axes.xaxis)
    return [chart]


def build_proposal_charts(matches: Matches) -> list[Chart]:
    """Plot one model's proposal recall against the IoU threshold and the proposal count."""
    recalls = _compute_recall_by_limit(matches)
    if not recalls:
        return []
    limits = [limit for limit in recalls if limit >= 10] or list(recalls)
    curves_by_iou = [
        _Curve(f"top {limit}", recalls[limit], get_color(index))
        for index, limit in enumerate(reversed(limits))
    ]
    curves_by_count = _get_iou_curves(np.stack(list(recalls.values()), axis=1), " (AR)")
    caption = f"The model output at most {matches.max_proposal_count:,} proposals per image."
    return [
        _plot_recall_by_iou("Recall vs. IoU", curves_by_iou),
        _plot_recall_by_count(caption, curves_by_count),
    ]


def build_comparison_charts(
    models: Mapping[str, Matches], colors: Mapping[str, str]
) -> list[Chart]:
    """Plot precision and proposal recall with one curve per model, in `colors[model_name]`."""
    precision_curves, curves_by_iou, curves_by_count = [], [], []
    for name, matches in models.items():
        if matches.has_detections and len(matches.gt_classes):
            precision = np.nanmean(matches.compute_precision()[:, IOU_50_INDEX], axis=0)
            precision_curves.append(_Curve(name, precision, colors[name]))
        if recalls := _compute_recall_by_limit(matches):
            average_recalls = np.mean(list(recalls.values()), axis=1)
            curves_by_iou.append(_Curve(name, matches.compute_recall(100), colors[name]))
            curves_by_count.append(_Curve(name, average_recalls, colors[name]))
    charts = []
    if precision_curves:
        caption = "Mean over the classes at IoU 0.5. The legend shows AP50."
        protocol = next(iter(models.values())).protocol
        charts.append(_plot_precision("Precision vs. recall", caption, protocol, precision_curves))
    if curves_by_iou:
        caption = "Mean over IoU 0.50 to 0.95. Each curve ends at its model's proposal count."
        charts.append(_plot_recall_by_iou("Recall of 100 proposals vs. IoU", curves_by_iou))
        charts.append(_plot_recall_by_count(caption, curves_by_count))
    return charts


def _select_classes[T](ranked_classes: Sequence[T], caption: str) -> tuple[Sequence[T], str]:
    """Return the classes to plot, and `caption` with a sentence on any that are omitted."""
    if len(ranked_classes) <= len(COLORS):
        return ranked_classes, caption
    caption += f" Only the top 4 and bottom 4 of {len(ranked_classes):,} classes are plotted."
    return [*ranked_classes[:4], *ranked_classes[-4:]], caption


def _compute_recall_by_limit(matches: Matches) -> dict[int, np.ndarray]:
    """Return recall by IoU for each limit, up to the first that includes all proposals."""
    if not matches.has_proposals or not len(matches.gt_classes):
        return {}
    limits = PROPOSAL_LIMITS[: np.searchsorted(PROPOSAL_LIMITS, matches.max_proposal_count) + 1]
    return {limit: matches.compute_recall(limit) for limit in limits}


def _get_iou_curves(values: np.ndarray, mean_suffix: str = "") -> list[_Curve]:
    """Reduce (IoU thresholds, N) `values` to the curves at IoU 0.50 and 0.75 and the mean curve."""
    return [
        _Curve("IoU 0.50", values[IOU_50_INDEX], get_color(0)),
        _Curve("IoU 0.75", values[IOU_75_INDEX], get_color(1)),
        _Curve(f"IoU 0.50 to 0.95{mean_suffix}", values.mean(axis=0), get_color(2)),
    ]


def _plot_precision(title: str, caption: str, protocol: str, curves: Iterable[_Curve]) -> Chart:
    chart, recall = Chart(title, caption), 100 * RECALL_THRESHOLDS[protocol]
    with chart.open_axes("recall (%)", "precision (%)") as axes:
        for label, precision, color in curves:
            chart.plot_line(axes, recall, precision, f"{label}: {precision.mean():.1f}", color)
        axes.set(xlim=(0, 101), ylim=_PERCENT_RANGE)
    return chart


def _plot_recall_by_iou(title: str, curves: Iterable[_Curve]) -> Chart:
    chart = Chart(title, "The legend shows each curve's mean, which is its AR.")
    with chart.open_axes("IoU threshold", "recall (%)") as axes:
        for label, recall, color in curves:
            chart.plot_line(axes, IOU_THRESHOLDS, recall, f"{label}: {recall.mean():.1f}", color)
        axes.set(ylim=_PERCENT_RANGE)
    return chart


def _plot_recall_by_count(caption: str, curves: Iterable[_Curve]) -> Chart:
    """Each curve has one value for each element of a prefix of `PROPOSAL_LIMITS`."""
    chart = Chart("Recall vs. proposal count", caption)
    with chart.open_axes("proposals per image", "recall (%)") as axes:
        for label, recall, color in curves:
            chart.plot_line(axes, PROPOSAL_LIMITS[: len(recall)], recall, label, color)
        axes.set(xscale="log", ylim=_PERCENT_RANGE)
        format_log_axis(axes.xaxis)
    return chart
