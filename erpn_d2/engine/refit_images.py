"""Selecting the few images that a refit learns from, and those that evaluate it."""

import random
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

from detectron2.data import DatasetCatalog

from ..data.dataset_images import has_gt_boxes
from ..data.splits import DatasetSource, SplitSpec

_MIN_IMAGES_FOR_HOLDOUT = 50  # a fifth of fewer images says little about the accuracy

type Record = dict[str, Any]


def needs_cross_validation(dataset: DatasetSource, spec: SplitSpec, image_count: int) -> bool:
    """Return True if a small dataset has no evaluation split, and a holdout would cost images."""
    if spec.test is not None:
        return False
    all_count, train_count = (
        sum(map(has_gt_boxes, DatasetCatalog.get(name)))
        for name in (dataset.get_dataset_name(spec.train), dataset.register_train_set(spec))
    )
    return all_count < _MIN_IMAGES_FOR_HOLDOUT and train_count < image_count


def get_class_indices(record: Record) -> Set[int]:
    return {a["category_id"] for a in record["annotations"] if not a.get("iscrowd")}


def draw_records(records: Sequence[Record], count: int, seed: int = 0) -> list[Record]:
    """Draw `count` records at random: first to cover the classes, and those without boxes last."""
    records = random.Random(seed).sample(records, len(records))
    classes_by_record = list(map(get_class_indices, records))
    image_counts = Counter(index for classes in classes_by_record for index in classes)
    covering: set[int] = set()
    covered_classes: set[int] = set()
    for class_index in sorted(image_counts, key=image_counts.__getitem__):
        if class_index not in covered_classes and len(covering) < count:
            index = next(i for i, x in enumerate(classes_by_record) if class_index in x)
            covering.add(index)
            covered_classes |= classes_by_record[index]
    order = sorted(range(len(records)), key=lambda i: (i not in covering, not classes_by_record[i]))
    return [records[index] for index in order[:count]]
