"""Rotated boxes, which CVAT and roLabelImg store as the unrotated box and an angle."""

import math
from typing import Any

import numpy as np


def parse_rotation(attribute: Any) -> float:
    """Return the angle in degrees, or 0 if `attribute` is not a finite number.

    Other values are not errors, because a user-defined attribute can have the same name.
    """
    try:
        angle = float(attribute)
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return angle if math.isfinite(angle) else 0.0


def enclose_rotated_boxes(boxes: np.ndarray, angles: dict[int, float]) -> None:
    """Replace each rotated box with its axis-aligned bounding box, in place.

    Args:
        boxes: (N, 4) XYWH boxes before rotation.
        angles: rotation about the box center in degrees, by row index.
    """
    rows = list(angles)
    radians = np.radians(list(angles.values()))[:, None]
    xy, wh = np.hsplit(boxes[rows], 2)
    cos, sin = (np.abs(function(radians)).round(12) for function in (np.cos, np.sin))
    enclosing_wh = (cos * np.abs(wh) + sin * np.abs(wh[:, ::-1])) * wh.all(axis=1)[:, None]
    boxes[rows] = np.hstack([xy + (wh - enclosing_wh) / 2, enclosing_wh])
