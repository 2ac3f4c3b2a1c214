"""Selecting score thresholds, and applying them and class-agnostic NMS to detections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from detectron2.structures import Instances
from torchvision.ops import nms

from ..evaluation.thresholds import Thresholds
from ..utils.checks import check_range

DEFAULT_THRESHOLD = 0.5  # for a run that stores none
_AGNOSTIC_NMS_THRESHOLD = 0.5

# A score; "best" or "per-class" for the run's; or scores by class name, with "best" for the rest.
type Threshold = float | str | Mapping[str, float]


@dataclass
class DetectionFilter:
    """Keeps the detections that reach their class's threshold."""

    class_thresholds: list[float] | None
    agnostic_nms: bool = False

    def __call__(self, instances: Instances) -> Instances:
        if self.class_thresholds is not None:
            thresholds = instances.scores.new_tensor(self.class_thresholds)
            instances = instances[instances.scores >= thresholds[instances.pred_classes]]
        if not self.agnostic_nms:
            return instances
        boxes, scores = instances.pred_boxes.tensor, instances.scores.to(torch.float32)
        return instances[nms(boxes, scores, _AGNOSTIC_NMS_THRESHOLD)]


def resolve_thresholds(
    threshold: Threshold | None,
    precision: float | None,
    classes: list[str],
    stored: Thresholds | None,
) -> list[float]:
    """Return the threshold of each class. Without `threshold` and `precision`, that is "best"."""
    best = stored.best_f1 if stored else DEFAULT_THRESHOLD
    if precision is not None and threshold is not None:
        raise ValueError("Pass either a threshold or a precision.")
    if precision is not None or threshold == "per-class":
        if stored is None:
            raise ValueError(
                "The run stores no validation thresholds. Pass the threshold as a number."
            )
        if precision is None:
            return stored.by_class
        check_range("precision", precision, 0, 1)
        if (percent := math.ceil(round(100 * precision, 6))) >= len(stored.by_precision):
            raise ValueError(
                f"No threshold gives a precision of {precision} on {stored.split}; the highest is "
                f"{(len(stored.by_precision) - 1) / 100}."
            )
        return [stored.by_precision[percent]] * len(classes)
    if threshold is None or threshold == "best":
        return [best] * len(classes)
    if isinstance(threshold, str):
        raise ValueError(f'threshold must be a number, "best" or "per-class", got {threshold!r}')
    by_name = threshold if isinstance(threshold, Mapping) else dict.fromkeys(classes, threshold)
    for name, value in by_name.items():
        if name not in classes:
            raise ValueError(f"threshold names the class {name!r}, which the run does not have.")
        check_range("threshold", value, 0, 1)
    return [float(by_name.get(name, best)) for name in classes]
