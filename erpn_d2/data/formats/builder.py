"""Collecting the annotations of one split, for the readers that parse one shape at a time."""

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from ..files import normalize_class_name
from ..images import read_image_size
from .annotations import ImageEntry, SplitAnnotations
from .masks import Mask, add_masks, check_polygon, compute_mask_box
from .repair import repair_boxes
from .rotation import enclose_rotated_boxes

type Size = tuple[float, float]  # width and height


class SplitBuilder:
    """Its `add_*` methods raise `ValueError` without the file name, which the reader adds.

    Args:
        class_names: the classes that the dataset declares. Others are added as they occur.
        issues: the initial `issues`, which are copied.

    Attributes:
        issues: the files to report, by description.
    """

    def __init__(
        self, class_names: Iterable[str] = (), issues: Mapping[str, Iterable[str]] | None = None
    ) -> None:
        self.images: list[ImageEntry] = []
        self.issues: dict[str, list[str]] = defaultdict(list)
        self.issues |= {description: list(names) for description, names in (issues or {}).items()}
        self._source_names: list[str] = []
        self._mismatched_sizes: dict[int, Size] = {}
        self._label_by_name = {name: i for i, name in enumerate(dict.fromkeys(class_names))}
        self._image_indices, self._labels, self._corners = array("i"), array("i"), array("d")
        self._flags = array("b")  # bit 0: difficult; bit 1: the corners are 1-based and inclusive
        self._angles: dict[int, float] = {}
        self._masks: dict[int, Mask] = {}
        self._row_by_group: dict[Hashable, int] = {}

    def add_image(self, path: str, source_name: str, declared_size: Size | None = None) -> int:
        """Validate an image file, and return its index.

        Args:
            source_name: the location of its annotations, for messages.
        """
        index, size = len(self.images), read_image_size(path)[:2]
        self.images.append(ImageEntry(index + 1, path, *size))
        self._source_names.append(source_name)
        if declared_size is not None and declared_size != size:
            self._mismatched_sizes[index] = declared_size
        return index

    def add_box(
        self,
        image_index: int,
        class_name: str,
        corners: Sequence[float],
        is_one_based: bool = False,
        is_difficult: bool = False,
        degrees: float = 0,
    ) -> None:
        """Add an XYXY box, which is rotated by `degrees` about its center."""
        if not math.isfinite(sum(corners)):
            raise ValueError(f"coordinates must be finite, got {list(corners)}")
        label = self._label_by_name.get(class_name)
        if label is None:
            if not class_name.strip():
                raise ValueError("the class name is empty")
            label = self._label_by_name[class_name] = len(self._label_by_name)
        if degrees:
            self._angles[len(self._labels)] = degrees
        self._image_indices.append(image_index)
        self._labels.append(label)
        self._corners.extend(corners)
        self._flags.append(is_difficult + 2 * is_one_based)

    def add_polygon(
        self, image_index: int, class_name: str, polygon: list[float], group: Hashable = None
    ) -> None:
        """Add XY coordinates. An image's polygons of one class and `group` are one instance."""
        if len(polygon) < 6 or len(polygon) % 2:
            self.issues["Dropped polygons with fewer than 3 points"].append(
                self._source_names[image_index]
            )
            return
        check_polygon(polygon, self.images[image_index])
        row = len(self._labels)
        if group is not None:
            row = self._row_by_group.setdefault((image_index, class_name, group), row)
        if row == len(self._labels):
            self.add_mask(image_index, class_name, [polygon])
            return
        self._masks[row].append(polygon)  # type: ignore[union-attr]
        x0, y0, x1, y1 = self._corners[4 * row : 4 * row + 4]
        xs, ys = [x0, x1, *polygon[::2]], [y0, y1, *polygon[1::2]]
        self._corners[4 * row : 4 * row + 4] = array("d", [min(xs), min(ys), max(xs), max(ys)])

    def add_mask(self, image_index: int, class_name: str, mask: Mask) -> None:
        x, y, width, height = compute_mask_box(mask)
        self._masks[len(self._labels)] = mask
        self.add_box(image_index, class_name, (x, y, x + width, y + height))

    def build(self, keeps_class_order: bool = False) -> SplitAnnotations:
        """Return the repaired annotations. The builder cannot be used afterward.

        Args:
            keeps_class_order: use the positions in `class_names` as IDs, instead of sorting.
        """
        names = [normalize_class_name(name) for name in self._label_by_name]
        unique_names = dict.fromkeys(names if keeps_class_order else sorted(names))
        index_by_name = {name: index for index, name in enumerate(unique_names)}
        label_to_index = np.array([index_by_name[name] for name in names], np.int32)
        flags, boxes = np.asarray(self._flags), np.asarray(self._corners).reshape(-1, 4)
        _convert_to_xywh(boxes, flags[:, None] >= 2)
        enclose_rotated_boxes(boxes, self._angles)
        split = SplitAnnotations(
            self.images,
            class_ids={n: i if keeps_class_order else n for n, i in index_by_name.items()},
            image_indices=np.asarray(self._image_indices),
            class_indices=label_to_index[np.asarray(self._labels)],
            boxes=boxes,
            ignore_mask=flags % 2 == 1,
            ignored_as_difficult=True,
        )
        if self._masks:
            add_masks(split, [self._masks.get(row) for row in range(len(boxes))])
        repair_boxes(split, self._source_names.__getitem__, self._mismatched_sizes)
        for description, files in self.issues.items():
            split.add_issue(description, files)
        return split


def parse_declared_size(width: object, height: object) -> Size | None:
    """Return the size that an annotation file declares; None if it is missing or invalid."""
    try:
        size = float(width), float(height)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return size if size[0] > 0 and size[1] > 0 else None


def _convert_to_xywh(corners: np.ndarray, is_one_based: np.ndarray) -> None:
    """Convert (N, 4) XYXY boxes to continuous XYWH, in place. `is_one_based` is (N, 1).

    Zero and negative sizes keep their sign, so that `repair_boxes` detects them.
    """
    xy, wh = np.hsplit(corners, 2)
    wh -= xy
    xy -= is_one_based & (wh > 0)
    wh += is_one_based & (wh > 0)
    wh -= is_one_based & (wh < 0)
