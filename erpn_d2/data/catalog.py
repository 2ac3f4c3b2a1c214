"""Registration of datasets in Detectron2's `DatasetCatalog` and `MetadataCatalog`."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from .coco_export import MetadataWithJSON, get_category_ids
from .discovery import merge_class_ids, read_dataset

_DATASETS_ENV_VAR = "ERPN_DATASETS"

logger = logging.getLogger("detectron2.erpn")


def register_dataset(name: str, path: str | os.PathLike[str]) -> dict[str, str]:
    """Validate a dataset, and register each split as `<name>_<split>`.

    All splits have the same `thing_classes`, and `evaluator_type` "coco".

    Args:
        name: prefix of the registered names.
        path: the dataset directory, or one annotation file.
    Returns:
        The registered name of each split, such as `{"train": "cells_train"}`.
    Raises:
        FileNotFoundError: `path` does not exist.
        ValueError: a file is invalid, or a name is already registered.
    """
    return register_splits(f"{name}_", path)


def register_splits(prefix: str, path: str | os.PathLike[str]) -> dict[str, str]:
    """Register each split as `<prefix><split>`. See `register_dataset`."""
    splits = read_dataset(Path(path).expanduser().resolve())
    dataset_names = {split_name: prefix + split_name for split_name in splits}
    _check_unregistered(dataset_names.values())
    class_ids = merge_class_ids(list(splits.values()))
    for name, split in zip(dataset_names.values(), splits.values(), strict=True):
        metadata = {
            **split.metadata,
            "thing_classes": list(class_ids),
            "thing_dataset_id_to_contiguous_id": {
                class_id: index for index, class_id in enumerate(class_ids.values())
            },
            "problems": split.issues,
            "dropped_boxes": split.dropped_box_count,
        }
        _register_loader(name, functools.partial(split.build_records, list(class_ids)), metadata)
        for issue in split.issues:
            logger.warning("%s: %s", name, issue)
    return dataset_names


def register_subset(name: str, source_name: str, image_ids: Iterable[int | str]) -> None:
    """Register a subset of the images of a dataset, with the same metadata.

    Args:
        name: name of the new dataset.
        source_name: name of a registered dataset.
        image_ids: `image_id` of each image to include. The source's order is preserved.
    """
    _check_unregistered([name])
    subset_ids = set(image_ids)
    unknown_ids = subset_ids - {record["image_id"] for record in DatasetCatalog.get(source_name)}
    if unknown_ids:
        raise ValueError(
            f"image_ids contains {min(unknown_ids, key=str)!r}, "
            f"which is not an image_id of {source_name}"
        )
    metadata = MetadataCatalog.get(source_name).as_dict()
    _register_loader(name, functools.partial(_load_subset, source_name, subset_ids), metadata)


def register_with_classes(name: str, source_name: str, classes: list[str]) -> None:
    """Register a dataset again, with `category_id` as an index into `classes`.

    Classes are matched by name, and keep their dataset IDs. Boxes of other classes are dropped.
    """
    metadata = MetadataCatalog.get(source_name).as_dict()
    source_classes, source_ids = metadata["thing_classes"], get_category_ids(source_name)
    id_by_name = dict(zip(source_classes, source_ids, strict=True))
    new_ids = itertools.count(max(source_ids) + 1)
    index_by_name = {class_name: index for index, class_name in enumerate(classes)}
    metadata["thing_classes"] = list(classes)
    metadata["thing_dataset_id_to_contiguous_id"] = {
        id_by_name[class_name] if class_name in id_by_name else next(new_ids): index
        for class_name, index in index_by_name.items()
    }

    def load_records() -> list[dict[str, Any]]:
        records = DatasetCatalog.get(source_name)  # the readers build new dicts for each call
        for record in records:
            record["annotations"] = [
                annotation | {"category_id": index_by_name[class_name]}
                for annotation in record["annotations"]
                if (class_name := source_classes[annotation["category_id"]]) in index_by_name
            ]
        return records

    _register_loader(name, load_records, metadata)


def register_from_environment() -> None:
    """Register each path in `$ERPN_DATASETS` under its base name, for Detectron2's scripts."""
    for path in filter(None, os.environ.get(_DATASETS_ENV_VAR, "").split(os.pathsep)):
        register_dataset(Path(os.path.abspath(path)).name, path)


def _load_subset(source_name: str, image_ids: set[int | str]) -> list[dict[str, Any]]:
    return [record for record in DatasetCatalog.get(source_name) if record["image_id"] in image_ids]


def _check_unregistered(names: Iterable[str]) -> None:
    for name in names:
        if name in DatasetCatalog:
            raise ValueError(f"A dataset named {name} is already registered")


def _register_loader(name: str, loader: Callable[[], list[Any]], metadata: dict[str, Any]) -> None:
    DatasetCatalog.register(name, loader)
    attributes = MetadataCatalog.get(name).as_dict() | metadata
    attributes |= {"name": name, "evaluator_type": "coco", "image_root": ""}
    attributes.pop("json_file", None)
    MetadataCatalog[name] = MetadataWithJSON(**attributes)
