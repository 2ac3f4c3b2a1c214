"""Format-independent, columnar storage of the annotations of one split.

N: number of annotations.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from detectron2.structures import BoxMode

from ...utils.garbage_collection import disable_gc
from ...utils.text import format_examples

_BOX_CHUNK_SIZE = 50_000  # bounds the size of temporary arrays


class ImageEntry(NamedTuple):
    """One image of a split. `width` and `height` are those after EXIF orientation."""

    id: int | str
    file_name: str
    width: int
    height: int


@dataclass
class SplitAnnotations:
    """The images and annotations of one split, with one array row per annotation.

    Attributes:
        images: the images, in record order.
        class_ids: the ID in the annotation files of each class name.
        image_indices: (N,) indices into `images`.
        class_indices: (N,) indices into `class_ids`.
        boxes: (N, 4) XYWH boxes, in pixels.
        ignore_mask: (N,) True for crowd and difficult annotations.
        ignored_as_difficult: whether `ignore_mask` means VOC's `difficult` or COCO's `iscrowd`.
        extra_fields: (N,) values of each additional key of the annotation dicts.
        metadata: additional entries for `MetadataCatalog`.
        issues: one message for each type of repair or exclusion.
        dropped_box_count: number of boxes that `repair_boxes` removed.
    """

    images: list[ImageEntry]
    class_ids: dict[str, int | str]
    image_indices: np.ndarray
    class_indices: np.ndarray
    boxes: np.ndarray
    ignore_mask: np.ndarray
    ignored_as_difficult: bool = False
    extra_fields: dict[str, np.ndarray] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    issues: list[str] = field(default_factory=list)
    dropped_box_count: int = 0

    def add_issue(self, description: str, files: Sequence[str]) -> None:
        """Append a message with the occurrence count and the first few files to `issues`.

        Args:
            description: the repair or exclusion.
            files: the file of each occurrence. If empty, no message is appended.
        """
        if files:
            self.issues.append(f"{description} ({len(files):,}): {format_examples(files)}")

    def iter_chunks(self) -> Iterator[slice]:
        """Yield consecutive slices of bounded length that cover all N rows."""
        for start in range(0, len(self.boxes), _BOX_CHUNK_SIZE):
            yield slice(start, start + _BOX_CHUNK_SIZE)

    def select_rows(self, rows: np.ndarray) -> None:
        """Keep only the annotations at the indices `rows`, in that order."""
        self.image_indices, self.class_indices = self.image_indices[rows], self.class_indices[rows]
        self.boxes, self.ignore_mask = self.boxes[rows], self.ignore_mask[rows]
        self.extra_fields = {key: values[rows] for key, values in self.extra_fields.items()}

    @disable_gc()
    def build_records(self, class_names: list[str]) -> list[dict[str, Any]]:
        """Build new dicts in Detectron2's dataset format. The rows must be sorted by image.

        Args:
            class_names: the classes of the whole dataset; `category_id` is an index into it.
        Returns:
            One dict per image.
        """
        index_by_name = {name: index for index, name in enumerate(class_names)}
        contiguous_ids = np.array([index_by_name[name] for name in self.class_ids], dtype=int)
        annotations = itertools.chain.from_iterable(
            self._build_annotations(rows, contiguous_ids) for rows in self.iter_chunks()
        )
        box_counts = np.bincount(self.image_indices, minlength=len(self.images)).tolist()
        return [
            {
                "file_name": image.file_name,
                "image_id": image.id,
                "width": image.width,
                "height": image.height,
                "annotations": list(itertools.islice(annotations, box_count)),
            }
            for image, box_count in zip(self.images, box_counts, strict=True)
        ]

    def _build_annotations(self, rows: slice, contiguous_ids: np.ndarray) -> list[dict[str, Any]]:
        # Equal coordinates share one float object, which saves 25% of the records' memory.
        coordinates, inverse_indices = np.unique(self.boxes[rows], return_inverse=True)
        boxes = coordinates.astype(object)[inverse_indices].reshape(-1, 4).tolist()
        category_ids = contiguous_ids[self.class_indices[rows]].tolist()
        crowd_flags = self.ignore_mask[rows].astype(int).tolist()
        box_mode = BoxMode.XYWH_ABS
        annotations = [
            {"bbox": box, "bbox_mode": box_mode, "category_id": category_id, "iscrowd": iscrowd}
            for box, category_id, iscrowd in zip(boxes, category_ids, crowd_flags, strict=True)
        ]
        for key, column in self.extra_fields.items():
            for annotation, value in zip(annotations, column[rows].tolist(), strict=True):
                annotation[key] = value
        if self.ignored_as_difficult:
            for row in np.flatnonzero(self.ignore_mask[rows]):
                annotations[row]["difficult"] = True
        return annotations
