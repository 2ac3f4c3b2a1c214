"""The HTML report of one run (report.html)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..evaluation.matches import Matches
from ..evaluation.protocol import IOU_50_INDEX
from ..evaluation.thresholds import find_operating_point
from ..utils.files import PathLike
from .errors import build_error_context
from .examples import select_examples
from .metric_charts import build_detection_charts, build_miss_rate_charts, build_proposal_charts
from .metrics import read_curves
from .recorder import DetectionRecorder
from .rendering import write_html
from .training_charts import build_anchor_charts, build_svm_charts, build_training_charts

_MAX_CLASS_ROWS = 2000
_SUMMARY_METRICS = (  # (task, metric, label)
    ("bbox", "AP", "AP"),
    ("bbox", "AP50", "AP50"),
    ("bbox", "AP75", "AP75"),
    ("bbox", "APs", "AP, small"),
    ("bbox", "APm", "AP, medium"),
    ("bbox", "APl", "AP, large"),
    ("segm", "AP", "Mask AP"),
    ("keypoints", "AP", "Keypoint AP"),
    ("proposal_recall", "AR@10", "Proposal AR@10"),
    ("proposal_recall", "AR@100", "Proposal AR@100"),
)


class _ClassRow(NamedTuple):
    name: str
    gt_count: int
    metrics: list[float]


def write_report(
    path: PathLike,
    *,
    title: str,
    facts: Mapping[str, str],
    results: Mapping[str, Any],
    recorder: DetectionRecorder | None,
    metrics_file: PathLike | None = None,
    anchor_shapes: np.ndarray | None = None,
    box_sizes: np.ndarray | None = None,
) -> None:
    """Write a self-contained HTML report. Sections whose input is None or empty are omitted.

    Args:
        path: the output file.
        title: the heading. Like every other string, it is HTML-escaped.
        facts: labels and values for the summary under the heading.
        results: the results of `build_evaluator`'s evaluator.
        recorder: a recorder that ran together with that evaluator.
        metrics_file: Detectron2's metrics.json.
        anchor_shapes: (A, 2) anchor widths and heights, in pixels of the network input.
        box_sizes: (N, 2) ground-truth widths and heights, in the same unit.
    """
    curves = {} if metrics_file is None else read_curves(metrics_file)
    evaluation = None
    if recorder and recorder.images:
        evaluation = _build_evaluation_context(recorder, results.get("proposal_recall", {}))
    write_html(
        path,
        "run.html",
        title=title,
        summary=facts,
        summary_metrics=[
            (label, results[task][metric])
            for task, metric, label in _SUMMARY_METRICS
            if metric in results.get(task, ())
        ],
        evaluation=evaluation,
        training_charts=build_training_charts(curves),
        svm_charts=build_svm_charts(curves),
        anchor_charts=build_anchor_charts(anchor_shapes, box_sizes),
    )


def _build_evaluation_context(
    recorder: DetectionRecorder, recall_results: Mapping[str, float]
) -> dict[str, Any]:
    matches = recorder.matches
    precision, point = matches.compute_precision(), find_operating_point(matches)
    metric_names, class_rows = _build_class_table(matches, precision, recall_results)
    omitted_row_count = max(len(class_rows) - _MAX_CLASS_ROWS, 0)
    del class_rows[_MAX_CLASS_ROWS // 2 : _MAX_CLASS_ROWS // 2 + omitted_row_count]
    return {
        "matches": matches,
        "metric_names": metric_names,
        "class_rows": class_rows,
        "omitted_row_count": omitted_row_count,
        "detection_charts": [
            *build_detection_charts(matches, precision),
            *build_miss_rate_charts(recorder.miss_rate if len(matches.scores) else None),
        ],
        "proposal_charts": build_proposal_charts(matches),
        "errors": recorder.error_analysis and build_error_context(recorder.error_analysis),
        "operating_point": point,
        "examples": select_examples(recorder, point.score_threshold if point else -math.inf),
    }


def _build_class_table(
    matches: Matches, precision: np.ndarray, recall_results: Mapping[str, float]
) -> tuple[list[str], list[_ClassRow]]:
    """Return the metric names, and one row per class by ascending value of the first metric."""
    columns = {}
    if matches.has_detections:
        columns["AP"] = precision.mean(axis=(1, 2))
        columns["AP50"] = precision[:, IOU_50_INDEX].mean(axis=1)
    if "AR@100" in recall_results:
        recalls = [recall_results.get(f"AR@100-{name}") for name in matches.class_names]
        columns["AR@100"] = np.array(recalls, float)
    if not columns:
        return [], []
    gt_counts = np.bincount(matches.gt_classes, minlength=len(matches.class_names))
    metrics = np.stack(list(columns.values()), axis=1)
    return list(columns), [
        _ClassRow(matches.class_names[index], gt_counts[index], metrics[index].tolist())
        for index in np.argsort(metrics[:, 0], kind="stable")
    ]
