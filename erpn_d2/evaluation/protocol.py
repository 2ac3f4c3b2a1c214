"""Thresholds and limits of the COCO and Pascal VOC evaluation protocols."""

import sys

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_50_INDEX, IOU_75_INDEX = 0, 5

# For each protocol, the recall values at which precision is sampled.
RECALL_THRESHOLDS = {
    "coco": np.linspace(0, 1, 101),
    "voc2007": np.arange(0, 1.1, 0.1),
    "voc2012": (np.arange(2000) + 0.5) / 2000,  # the area under the curve, within 0.03 AP
}

# Inclusive bounds in square pixels, keyed by the suffix of the metric name ("APs", "ARm").
AREA_RANGES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}

COCO_MAX_DETECTIONS = {"bbox": 100, "segm": 100, "keypoints": 20}


def is_in_area_range(areas: np.ndarray, range_name: str) -> np.ndarray:
    """Return a mask of the `areas` in `AREA_RANGES[range_name]`; false for NaN and negatives."""
    min_area, max_area = AREA_RANGES[range_name]
    return (areas >= min_area) & (areas <= max_area)


def resolve_max_detections(max_detections: int | None, max_gt_count: int, task: str) -> int:
    """Return the maximum number of detections to evaluate per image and class.

    Args:
        max_detections: the user's limit. None selects COCO's limit for `task`, or no limit if
            `max_gt_count` exceeds that.
        max_gt_count: the largest number of ground-truth instances in one image.
        task: "bbox", "segm" or "keypoints".
    """
    default = COCO_MAX_DETECTIONS[task]
    return max_detections or (default if max_gt_count <= default else sys.maxsize)
