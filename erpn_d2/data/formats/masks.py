"""Instance masks in Detectron2's dataset format."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as mask_util

from .annotations import ImageEntry, SplitAnnotations

Mask = list[list[float]] | dict[str, Any]  # polygons or compressed RLE

_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)


def check_polygon(polygon: Sequence[float], image: ImageEntry) -> None:
    """Rasterization allocates memory in proportion to the perimeter, so that is limited."""
    limit = 10 * max(image.width, image.height)
    if not math.isfinite(sum(polygon)) or max(polygon) > limit or min(polygon) < -limit:
        raise ValueError(
            f"the polygon coordinates of {image.file_name} must be finite and in "
            f"[{-limit}, {limit}], got [{np.min(polygon):g}, {np.max(polygon):g}]"
        )


def build_ellipse_polygon(
    center: complex, x_radius: float, y_radius: float, degrees: float = 0
) -> list[float]:
    """Return the XY coordinates of a polygon on an ellipse. `center` is `x + yj`."""
    offsets = x_radius * np.cos(_ELLIPSE_ANGLES) + 1j * y_radius * np.sin(_ELLIPSE_ANGLES)
    return (center + offsets * np.exp(1j * np.radians(degrees))).view(float).round(6).tolist()


def encode_mask_crop(crop: np.ndarray, left: int, top: int, image: ImageEntry) -> Mask:
    """Return the RLE mask of `image` that has the (h, w) binary `crop` at `left` and `top`."""
    pixels = np.zeros((image.height, image.width), np.uint8, order="F")
    crop = crop[max(-top, 0) :, max(-left, 0) :]
    region = pixels[max(top, 0) :, max(left, 0) :][: crop.shape[0], : crop.shape[1]]
    region[:] = crop[: region.shape[0], : region.shape[1]]
    rle = mask_util.encode(pixels)
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def compute_mask_box(mask: Mask) -> tuple[float, ...]:
    """Return the XYWH bounding box of `mask`."""
    if isinstance(mask, dict):
        return tuple(mask_util.toBbox(mask))
    xs, ys = ([value for polygon in mask for value in polygon[axis::2]] for axis in (0, 1))
    left, top = min(xs), min(ys)
    return left, top, max(xs) - left, max(ys) - top


def add_masks(split: SplitAnnotations, masks: list[Any]) -> None:
    """Store the mask of each row of `split`, unless all are None.

    Detectron2 requires a mask for all or none of an image's annotations, so None becomes the box.
    """
    if not any(masks):
        return
    rows_without_mask = [row for row, mask in enumerate(masks) if not mask]
    for row in rows_without_mask:
        x, y, width, height = split.boxes[row].tolist()
        masks[row] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    files = [split.images[split.image_indices[row]].file_name for row in rows_without_mask]
    split.add_issue("Used the box as the mask of annotations with no segmentation", files)
    split.extra_fields["segmentation"] = np.fromiter(masks, object)
