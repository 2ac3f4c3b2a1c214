"""Conversion of COCO segmentations to Detectron2's dataset format."""

import math

from pycocotools import mask as mask_util

from ..annotations import ImageEntry
from ..masks import Mask, check_polygon
from .parser import RLE, Annotation


def parse_mask(annotation: Annotation, image: ImageEntry) -> Mask | None:
    """Validate the segmentation of `annotation`. Return None if it is missing or degenerate."""
    segmentation = annotation.segmentation
    if isinstance(segmentation, RLE):
        return _parse_rle(segmentation, image) if segmentation.counts else None
    polygons = [item for item in segmentation or () if isinstance(item, list)]
    # Some tools write a single polygon as a flat list.
    polygons.append([item for item in segmentation or () if isinstance(item, float)])
    polygons = [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
    for polygon in polygons:
        check_polygon(polygon, image)
    return polygons or None


def _parse_rle(rle: RLE, image: ImageEntry) -> Mask:
    size = [image.height, image.width]
    if list(rle.size) != size:
        raise ValueError(f"the RLE size of {image.file_name} must be {size}, got {list(rle.size)}")
    if isinstance(rle.counts, str):
        return {"size": size, "counts": rle.counts}
    if min(rle.counts) < 0 or sum(rle.counts) > math.prod(size):
        raise ValueError(
            f"the RLE counts of {image.file_name} must be non-negative and sum to at most "
            f"{math.prod(size)}, got minimum {min(rle.counts)} and sum {sum(rle.counts)}"
        )
    counts = mask_util.frPyObjects({"size": size, "counts": rle.counts}, *size)["counts"]
    return {"size": size, "counts": counts.decode()}
