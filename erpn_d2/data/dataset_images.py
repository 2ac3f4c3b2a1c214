"""A registered dataset's images: subsets of them, and their identity by content."""

import itertools
import os
import random
import re
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..utils.checks import get_choice
from ..utils.files import PathLike
from ..utils.text import format_count, format_examples
from . import register_dataset, register_subset
from .catalog import register_with_classes
from .digests import DigestCache

_SAMPLING_SEED = 0


class DatasetImages:
    """A dataset on disk, registered under names that are not in use.

    A "file" is an image's path relative to the dataset.

    Attributes:
        dataset_names: the `DatasetCatalog` name of each split.
        classes, category_ids: the name and the dataset's id of each contiguous class index.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        name = _find_unused_name(re.sub(r"\W", "_", self.path.name))
        self.dataset_names = register_dataset(name, self.path)
        metadata = MetadataCatalog.get(next(iter(self.dataset_names.values())))
        self.classes: list[str] = list(metadata.thing_classes)
        ids = metadata.get("thing_dataset_id_to_contiguous_id") or {}
        self.category_ids = sorted(ids, key=ids.__getitem__) or [*range(1, len(self.classes) + 1)]
        self._root = f"{self.path.resolve() if self.path.is_dir() else self.path.resolve().parent}/"
        self._records: dict[str, dict[str, dict[str, Any]]] = {}
        self._digests = DigestCache()

    def get_dataset_name(self, split: str) -> str:
        return get_choice("The split", split, self.dataset_names)

    def register_with_classes(self, dataset_name: str, classes: list[str]) -> str:
        """Return the name of a copy of a registered set whose class indices refer to `classes`."""
        if classes == self.classes:
            return dataset_name
        name = _find_unused_name(f"{dataset_name}_reordered")
        register_with_classes(name, dataset_name, classes)
        return name

    def list_trained_images(self, dataset_name: str, trained: Set[int]) -> list[str]:
        """Return the paths of a registered set's images whose digests are in `trained`."""
        paths = (
            [record["file_name"] for record in DatasetCatalog.get(dataset_name)] if trained else []
        )
        return [
            p
            for p, d in zip(paths, self._digests.compute_digests(paths), strict=True)
            if d in trained
        ]

    def exclude_trained_images(
        self, dataset_name: str, trained: Set[int], warnings: list[str]
    ) -> str:
        """Return the name of a registered set without `list_trained_images`, and warn of those."""
        if not (paths := dict.fromkeys(self.list_trained_images(dataset_name, trained))):
            return dataset_name
        records = [r for r in DatasetCatalog.get(dataset_name) if r["file_name"] not in paths]
        examples = format_examples(path.removeprefix(self._root) for path in paths)
        if not any(map(has_gt_boxes, records)):
            raise ValueError(
                f"The model was trained on every evaluation image with boxes in {self.path}: "
                f"{examples}. Select other images with --split."
            )
        warnings.append(
            f"Not evaluating {format_count(len(paths), 'image')} that the model was trained on: "
            f"{examples}"
        )
        return self.register_records(dataset_name, records)

    def register_records(self, dataset_name: str, records: Iterable[dict[str, Any]]) -> str:
        """Return the name of the subset of a registered set that has `records`."""
        name = _find_unused_name(f"{dataset_name}_subset")
        register_subset(name, dataset_name, [record["image_id"] for record in records])
        return name

    def _get_records(self, split: str) -> dict[str, dict[str, Any]]:
        """Return the split's records by image path, relative to the dataset."""
        if split not in self._records:
            records = DatasetCatalog.get(self.get_dataset_name(split))
            self._records[split] = {r["file_name"].removeprefix(self._root): r for r in records}
        return self._records[split]

    def _get_paths(self, split: str, files: Iterable[str]) -> list[str]:
        records = self._get_records(split)
        return [records[file]["file_name"] for file in files]

    def _list_labeled_files(self, split: str) -> set[str]:
        return {file for file, record in self._get_records(split).items() if has_gt_boxes(record)}

    def _exclude_copies(self, split: str, *other_splits: str) -> set[str]:
        """Return the images of `split` whose content is in none of `other_splits`."""
        records = self._get_records(split)
        others = [
            p for other in other_splits for p in self._get_paths(other, self._get_records(other))
        ]
        copies = self._digests.find_copies(self._get_paths(split, records), others)
        return {file for file, record in records.items() if record["file_name"] not in copies}

    def _find_trained_files(self, split: str, files: Iterable[str], trained: Set[int]) -> set[str]:
        files = list(files) if trained else []
        digests = self._digests.compute_digests(self._get_paths(split, files))
        return {file for file, digest in zip(files, digests, strict=True) if digest in trained}

    def _sample_files(
        self, split: str, files: Set[str], fraction: float, max_count: int
    ) -> list[str]:
        """Sample the same fraction of the labeled images, at least one, and of the others."""
        labeled = sorted(files & self._list_labeled_files(split))
        fraction, rng = min(fraction, max_count / max(len(files), 1)), random.Random(_SAMPLING_SEED)
        sample = rng.sample(labeled, min(max(1, round(fraction * len(labeled))), len(labeled)))
        background = sorted(files - set(labeled))
        return sorted(sample + rng.sample(background, round(fraction * len(background))))

    def _check_files(self, split: str, files: list[str]) -> list[str]:
        if missing := set(files) - self._get_records(split).keys():
            raise ValueError(f"The held-out image {min(missing)} is no longer in {self.path}.")
        return files

    def _register_subset(self, split: str, suffix: str, files: list[str]) -> str:
        if len(files) == len(self._get_records(split)):
            return self.dataset_names[split]
        name = _find_unused_name(f"{self.dataset_names[split]}_{suffix}")
        image_ids = [self._get_records(split)[file]["image_id"] for file in files]
        register_subset(name, self.dataset_names[split], image_ids)
        return name


def has_gt_boxes(record: dict[str, Any]) -> bool:
    """Return whether a dataset record has a box that is neither crowd nor difficult."""
    return any(not annotation.get("iscrowd") for annotation in record["annotations"])


def _find_unused_name(name: str) -> str:
    """Return `name`, with a number if it is the name or prefix of a registered dataset."""
    used_names = [f"{used_name}_" for used_name in (*DatasetCatalog, *MetadataCatalog)]
    candidates = itertools.chain([name], (f"{name}{number}" for number in itertools.count(2)))
    return next(c for c in candidates if not any(n.startswith(f"{c}_") for n in used_names))
