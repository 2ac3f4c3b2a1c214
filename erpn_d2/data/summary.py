"""Statistics of a registered dataset."""

from dataclasses import dataclass

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog

from .coco_export import get_xywh_box, is_ignored
from .images import read_image_size


@dataclass
class DatasetSummary:
    """Statistics of a dataset with K boxes. Crowd and difficult boxes count only as ignored.

    Attributes:
        box_count: K.
        box_counts_by_class: number of boxes, by class name.
        ignored_box_count: number of crowd and difficult boxes.
        empty_image_count: number of images without boxes.
        max_boxes_per_image: maximum number of boxes in one image.
        box_sizes_wh: (K, 2) widths and heights, in pixels before resizing.
        box_image_sizes_wh: (K, 2) width and height of the image of each box.
        box_classes: (K,) class indices.
        problems: one message for each type of repair or exclusion during reading.
        dropped_box_count: number of boxes removed during reading.
    """

    image_count: int
    box_count: int
    box_counts_by_class: dict[str, int]
    ignored_box_count: int
    empty_image_count: int
    max_boxes_per_image: int
    box_sizes_wh: np.ndarray
    box_image_sizes_wh: np.ndarray
    box_classes: np.ndarray
    problems: list[str]
    dropped_box_count: int = 0


def summarize(name: str) -> DatasetSummary:
    """Compute the statistics of a dataset.

    Args:
        name: any registered dataset in Detectron2's dataset format.
    """
    records = DatasetCatalog.get(name)
    metadata = MetadataCatalog.get(name)
    per_image = [[a for a in r.get("annotations", []) if not is_ignored(a)] for r in records]
    box_counts = np.array([len(annotations) for annotations in per_image], dtype=int)
    annotations = [annotation for annotations in per_image for annotation in annotations]
    image_sizes = [
        (r["width"], r["height"]) if "width" in r else read_image_size(r["file_name"])[:2]
        for r in records
    ]
    box_classes = np.array([annotation["category_id"] for annotation in annotations], dtype=int)
    max_class = box_classes.max(initial=-1)
    class_names = metadata.get("thing_classes") or list(map(str, range(max_class + 1)))
    class_counts = np.bincount(box_classes, minlength=len(class_names)).tolist()
    if max_class >= len(class_names):
        raise ValueError(
            f"{name}: category_id must be less than the number of thing_classes "
            f"({len(class_names)}), got {max_class}"
        )
    return DatasetSummary(
        image_count=len(records),
        box_count=len(annotations),
        box_counts_by_class=dict(zip(class_names, class_counts, strict=True)),
        ignored_box_count=sum(len(record.get("annotations", [])) for record in records)
        - len(annotations),
        empty_image_count=int((box_counts == 0).sum()),
        max_boxes_per_image=int(box_counts.max(initial=0)),
        box_sizes_wh=np.reshape(
            [get_xywh_box(annotation)[2:] for annotation in annotations], (-1, 2)
        ),
        box_image_sizes_wh=np.reshape(image_sizes, (-1, 2)).repeat(box_counts, axis=0),
        box_classes=box_classes,
        problems=list(metadata.get("problems", [])),
        dropped_box_count=metadata.get("dropped_boxes", 0),
    )
