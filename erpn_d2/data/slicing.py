"""Training on tiles of large images, in which resizing would make the objects tiny."""

import copy
from typing import Any

import msgspec
import numpy as np
from detectron2.data import transforms as T

from ..utils.checks import check_int_range, check_range
from .coco_export import get_xywh_box

_MIN_VISIBLE_FRACTION = 0.3  # of a box's area, below which a tile does not have the box
_OBJECT_TILE_PROBABILITY = 0.8  # other tiles are uniformly random, so mostly background
_WHOLE_IMAGE_PROBABILITY = 0.2
_INFERENCE_TILE_FACTOR = 3  # larger tiles repeat fewer pixels in their overlaps


class Slicing(msgspec.Struct, frozen=True):
    """How a run slices its images. Lengths are in pixels of the original image.

    Attributes:
        scale: the factor by which a tile is resized for the model.
        tile_size: the side of a training tile.
        overlap: between adjacent tiles at inference. Any smaller object is whole in some tile.
        has_large_objects: whether the whole, resized image is also used, for larger objects.
    """

    scale: float
    tile_size: int
    overlap: int
    has_large_objects: bool

    def __post_init__(self) -> None:
        check_range("scale", self.scale, 0, 4, above=True)
        check_range("scale * tile_size", self.scale * self.tile_size, 16, 10_000)
        check_int_range("overlap", self.overlap, 0, self.tile_size)

    def list_windows(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """Return the XYXY inference tiles: equal in size, and only as large as needed."""
        spans = []
        for length in width, height:
            max_step = _INFERENCE_TILE_FACTOR * self.tile_size - self.overlap
            count = max(1, -(-(length - self.overlap) // max_step))
            size = min(length, -(-(length + (count - 1) * self.overlap) // count))
            starts = np.linspace(0, length - size, count).astype(int).tolist()
            spans.append([(start, start + size) for start in starts])
        return [(x0, y0, x1, y1) for y0, y1 in spans[1] for x0, x1 in spans[0]]

    def build_resize(self, width: int, height: int) -> T.ResizeTransform:
        new_height, new_width = (max(1, round(self.scale * n)) for n in (height, width))
        return T.ResizeTransform(height, width, new_height, new_width)

    def count_points_per_tile(self, points: np.ndarray, width: int, height: int) -> int:
        """Return the largest number of (K, 2) `points` in one inference tile of an image."""
        return max(
            int(((points >= window[:2]) & (points <= window[2:])).all(axis=1).sum())
            for window in self.list_windows(width, height)
        )

    def count_boxes_per_tile(self, record: dict[str, Any]) -> int:
        boxes = np.reshape([get_xywh_box(a) for a in record["annotations"]], (-1, 4))
        return self.count_points_per_tile(
            boxes[:, :2] + boxes[:, 2:] / 2, record["width"], record["height"]
        )


class TileMapper:
    """Makes a training `DatasetMapper` map a random tile of each record, instead of resizing it."""

    def __init__(self, mapper: Any, slicing: Slicing) -> None:
        self._mapper, self._slicing = mapper, slicing

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        if self._slicing.has_large_objects and np.random.rand() < _WHOLE_IMAGE_PROBABILITY:
            return self._mapper(record)
        annotations = [a for a in record["annotations"] if not a.get("iscrowd")]
        boxes = np.reshape([get_xywh_box(annotation) for annotation in annotations], (-1, 4))
        image_size = np.array([record["width"], record["height"]])
        size = np.minimum(image_size, self._slicing.tile_size)
        start = np.random.rand(2) * (image_size - size)
        if len(boxes) and np.random.rand() < _OBJECT_TILE_PROBABILITY:
            box = boxes[np.random.randint(len(boxes))]
            start = (box[:2] + box[2:] / 2 - np.random.rand(2) * size).clip(0, image_size - size)
        start = start.astype(int)
        visible_sizes = np.minimum(boxes[:, :2] + boxes[:, 2:], start + size) - np.maximum(
            boxes[:, :2], start
        )
        is_visible = visible_sizes.clip(min=0).prod(axis=1) >= _MIN_VISIBLE_FRACTION * boxes[
            :, 2:
        ].prod(axis=1)

        mapper = copy.copy(self._mapper)
        others = [a for a in mapper.augmentations.augs if not isinstance(a, T.ResizeShortestEdge)]
        crop = T.CropTransform(*start.tolist(), *size.tolist())
        mapper.augmentations = T.AugmentationList(
            [crop, self._slicing.build_resize(*size.tolist()), *others]
        )
        return mapper(
            record | {"annotations": [annotations[i] for i in np.flatnonzero(is_visible)]}
        )
