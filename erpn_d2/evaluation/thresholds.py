"""Precision and recall at IoU 0.5 as functions of the score threshold, and thresholds from them."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from .precision_recall import LabeledDetections
from .protocol import IOU_50_INDEX

_MIN_CLASS_INSTANCES = 10  # a class with fewer gets the threshold of all classes


class ThresholdCurve(NamedTuple):
    """One point for each distinct score, by descending score. Metrics are in percent."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    fp_counts: np.ndarray


class OperatingPoint(NamedTuple):
    """A score threshold, with its precision and recall in percent."""

    score_threshold: float
    precision: float
    recall: float


class Thresholds(msgspec.Struct):
    """The thresholds that a run stores in `run.json`."""

    best_f1: float
    precision: float
    recall: float
    split: str  # on which they were selected
    by_class: list[float]  # the best F1 of each class
    by_precision: list[float]  # at index p, the lowest threshold with a precision of p percent


def compute_threshold_curve(
    detections: LabeledDetections, class_index: int | None = None
) -> ThresholdCurve:
    """Compute the curve of one class or, by default, of all detections together."""
    is_evaluated = ~detections.ignored[:, IOU_50_INDEX] & np.isfinite(detections.scores)
    gt_count = len(detections.gt_classes)
    if class_index is not None:
        is_evaluated &= detections.classes == class_index
        gt_count = int((detections.gt_classes == class_index).sum())
    order = np.argsort(-detections.scores[is_evaluated])
    scores = detections.scores[is_evaluated][order]
    ranks = np.flatnonzero(np.diff(scores, append=-np.inf))  # a threshold cannot split tied scores
    tp_counts = detections.true_positives[is_evaluated, IOU_50_INDEX][order].cumsum()[ranks]
    return ThresholdCurve(
        scores[ranks],
        100 * tp_counts / (ranks + 1),
        100 * tp_counts / max(gt_count, 1),
        200 * tp_counts / (ranks + 1 + gt_count),
        ranks + 1 - tp_counts,
    )


def find_operating_point(
    detections: LabeledDetections, class_index: int | None = None
) -> OperatingPoint | None:
    """Return the point of maximum F1, or None if there is no true positive."""
    curve = compute_threshold_curve(detections, class_index)
    if not curve.f1.any():
        return None
    return OperatingPoint(*(float(values[curve.f1.argmax()]) for values in curve[:3]))


def select_thresholds(
    detections: LabeledDetections, class_count: int, split: str
) -> Thresholds | None:
    """Return None if there is no true positive."""
    if not (best := find_operating_point(detections)):
        return None
    by_class = [best.score_threshold] * class_count
    for index in np.flatnonzero(
        np.bincount(detections.gt_classes) >= _MIN_CLASS_INSTANCES
    ).tolist():
        by_class[index] = (find_operating_point(detections, index) or best).score_threshold
    curve = compute_threshold_curve(detections)
    by_precision = [
        float(curve.scores[curve.precision >= percent][-1])
        for percent in range(int(curve.precision.max()) + 1)
    ]
    by_class, by_precision = ([*map(_round_down, scores)] for scores in (by_class, by_precision))
    return Thresholds(_round_down(best.score_threshold), *best[1:], split, by_class, by_precision)


def _round_down(score: float) -> float:
    """Another device's rounding must not drop the detection that has `score`."""
    return max(0, math.floor(1000 * score - 0.1)) / 1000
