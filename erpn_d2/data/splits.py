"""Selecting a dataset's training, validation and evaluation images, which never overlap."""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..utils.files import PathLike
from ..utils.text import format_count, format_examples
from . import DatasetSummary, summarize
from .dataset_images import DatasetImages, has_gt_boxes

_HOLDOUT_FRACTION, _MAX_HOLDOUT_IMAGES = 0.2, 2000
_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES = 0.15, 500
_VALIDATION_PATTERNS = "^val", r"[\W_]val", "^dev"
_IDENTIFYING_IMAGE_COUNT = 50


class SplitSpec(msgspec.Struct):
    """The images that a run trains and evaluates on. It is stored as `data` in `run.json`.

    Images are named by their paths inside the dataset.
    """

    path: str
    train: str
    test: str | None  # None: evaluate on `held_out`
    held_out: list[str]  # images of the `train` split
    # Images that are reserved for selecting weights and learning rates, and their split.
    validation: list[str] = []
    validation_split: str | None = None


@dataclass
class RegisteredSplits:
    """The training and evaluation sets of a `SplitSpec`, by their names in `DatasetCatalog`."""

    spec: SplitSpec
    classes: list[str]
    train_name: str
    eval_name: str
    train_summary: DatasetSummary
    eval_summary: DatasetSummary
    warnings: list[str]  # about the images that were removed from either set

    @property
    def max_boxes_per_image(self) -> int:
        return max(self.train_summary.max_boxes_per_image, self.eval_summary.max_boxes_per_image)


class DatasetSource(DatasetImages):
    """A dataset on disk, and the roles of its splits.

    Args:
        reserves_validation: select weights on images that are neither trained on nor evaluated,
            even if they must be taken from the training split.
    """

    def __init__(self, path: PathLike, reserves_validation: bool = False) -> None:
        super().__init__(path)
        self.reserves_validation = reserves_validation

    def resolve_splits(
        self, train: str | None = None, test: str | None = None, trained: Set[int] = frozenset()
    ) -> SplitSpec:
        """Select the splits that are not given. Hold out images if there is no evaluation split.

        Args:
            trained: the digests of the images that the initial weights were trained on.
        """
        train = train or self._select_train_split(test)
        self._check_has_boxes(train)
        spec = SplitSpec(str(self.path), train, test or self._find_eval_split(train), [])
        if spec.test is not None:
            self._check_has_boxes(spec.test)
        else:
            files = set(self._get_records(train))
            new_files = files - self._find_trained_files(train, files, trained)
            files = new_files if new_files & self._list_labeled_files(train) else files
            self._check_labeled_count(train, self._get_records(train), "to evaluate")
            fraction = _HOLDOUT_FRACTION * len(self._get_records(train)) / len(files)
            spec.held_out = self._sample_files(train, files, min(fraction, 1), _MAX_HOLDOUT_IMAGES)
        if self.reserves_validation and spec.test != train:
            split, unused_files = self._find_unused_validation_files(spec)
            fraction = 1 if unused_files else _VALIDATION_FRACTION
            if not unused_files:
                split, unused_files = train, set(self._list_train_files(spec)[0])
                self._check_labeled_count(train, unused_files, "to select a learning rate")
            spec.validation = self._sample_files(
                split, unused_files, fraction, _MAX_VALIDATION_IMAGES
            )
            spec.validation_split = split
        return spec

    def register_splits(self, spec: SplitSpec, trained: Set[int] = frozenset()) -> RegisteredSplits:
        """Register and summarize the training and evaluation sets. See `resolve_splits`."""
        train_files, warnings = self._list_train_files(spec)
        train_name = self._register_subset(spec.train, "kept", train_files)
        eval_name = self.register_eval_set(spec)
        if spec.test != spec.train:
            eval_name = self.exclude_trained_images(eval_name, trained, warnings)
        summaries = summarize(train_name), summarize(eval_name)
        return RegisteredSplits(spec, self.classes, train_name, eval_name, *summaries, warnings)

    def register_eval_set(self, spec: SplitSpec) -> str:
        """Return the `DatasetCatalog` name of the evaluation set."""
        return self._register_subset(
            spec.test or spec.train, "held_out", self._list_eval_files(spec)
        )

    def register_validation_set(self, spec: SplitSpec, max_size: int | None = None) -> str | None:
        """Register at most `max_size` images on which to select weights. None if there are none.

        They are reserved or held-out images or those of a validation split, never of a test split.
        """
        if spec.validation_split:
            split, files = (
                spec.validation_split,
                set(self._check_files(spec.validation_split, spec.validation)),
            )
        elif spec.test == spec.train:
            return None
        elif self.evaluates_on_validation_set(spec):
            split, files = spec.test or spec.train, set(self._list_eval_files(spec))
        else:
            split, files = self._find_unused_validation_files(spec)
        if not files:
            return None
        sample = self._sample_files(split, files, 1, max_size or len(files))
        return self._register_subset(split, "validation", sample)

    def evaluates_on_validation_set(self, spec: SplitSpec) -> bool:
        """Return whether the evaluation images are also those of `register_validation_set`."""
        is_validation = spec.test is None or spec.test in self._match_splits(*_VALIDATION_PATTERNS)
        return is_validation and not spec.validation

    def register_train_set(self, spec: SplitSpec) -> str:
        """Return the `DatasetCatalog` name of the training set, without evaluation images."""
        return self._register_subset(spec.train, "kept", self._list_train_files(spec)[0])

    def compute_train_digests(self, spec: SplitSpec) -> set[int]:
        """Return the digests of the training images."""
        files, _ = self._list_train_files(spec)
        return set(self._digests.compute_digests(self._get_paths(spec.train, files)))

    def is_source_of(self, spec: SplitSpec, trained: Set[int]) -> bool:
        """Return whether `spec` was made from this dataset, possibly at another path.

        Args:
            trained: the digests of its training images; empty if they are unknown.
        """
        if self.path.resolve() == Path(spec.path).resolve():
            return True
        if not {spec.train, spec.test or spec.train} <= self.dataset_names.keys():
            return False
        if not self._get_records(spec.train).keys() >= set(spec.held_out):
            return False
        if not trained:
            return bool(spec.held_out)
        files = self._get_records(spec.train).keys() - set(spec.held_out)
        sample = self._sample_files(spec.train, files, 1, _IDENTIFYING_IMAGE_COUNT)
        return 2 * len(self._find_trained_files(spec.train, sample, trained)) > len(sample)

    def select_eval_split(self) -> str:
        """Select the split on which to evaluate a model that was trained on another dataset."""
        train = self._select_train_split(None)
        return self._find_eval_split(train) or train

    def _list_eval_files(self, spec: SplitSpec) -> list[str]:
        if spec.test is not None:
            return list(self._get_records(spec.test))
        return self._check_files(spec.train, spec.held_out)

    def _list_train_files(self, spec: SplitSpec) -> tuple[list[str], list[str]]:
        """Return the training images, and warnings about those that were removed."""
        records, copies = self._get_records(spec.train), {}
        if spec.test != spec.train:
            reserved = self._get_paths(spec.test or spec.train, self._list_eval_files(spec))
            if split := spec.validation_split:
                reserved += self._get_paths(split, self._check_files(split, spec.validation))
            copies = self._digests.find_copies(self._get_paths(spec.train, records), reserved)
        files = [file for file, record in records.items() if record["file_name"] not in copies]
        # The mapper drops crowd and difficult boxes, so these would be trained on as background.
        ignored = {
            f: None for f in files if records[f]["annotations"] and not has_gt_boxes(records[f])
        }
        duplicates = [
            f"{path.removeprefix(self._root)} = {other.removeprefix(self._root)}"
            for path, other in copies.items()
            if path != other
        ]
        warnings = [
            f"Not training on {format_count(len(names), 'image')} {reason}: "
            f"{format_examples(names)}"
            for reason, names in [
                ("with a copy among the evaluation images", duplicates),
                ("with only crowd or difficult boxes", ignored),
            ]
            if names
        ]
        if not self._list_labeled_files(spec.train).intersection(files):
            raise ValueError(
                f"Every image with boxes in the split {spec.train} of {self.path} is also an "
                f"evaluation image{': ' * bool(duplicates)}{format_examples(duplicates)}."
            )
        return [file for file in files if file not in ignored], warnings

    def _find_unused_validation_files(self, spec: SplitSpec) -> tuple[str, set[str]]:
        """Return a validation split, and those of its images that `spec` has no copy of."""
        for split in self._match_splits(*_VALIDATION_PATTERNS):
            files = self._exclude_copies(split, spec.train, spec.test or spec.train)
            if files & self._list_labeled_files(split):
                return split, files
        return spec.train, set()

    def _check_has_boxes(self, split: str) -> None:
        if not self._list_labeled_files(split):
            raise ValueError(f"The split {split} of {self.path} has no ground-truth boxes.")

    def _check_labeled_count(self, split: str, files: Iterable[str], purpose: str) -> None:
        if (count := len(self._list_labeled_files(split).intersection(files))) < 2:
            raise ValueError(
                f"{self.path} needs at least 2 images with boxes, to train and {purpose}; it "
                f"has {count}."
            )

    def _match_splits(self, *patterns: str) -> list[str]:
        """Return the splits with boxes whose names match, in the order of `patterns`."""
        return [
            split
            for pattern in patterns
            for split in sorted(self.dataset_names)
            if re.search(pattern, split, re.IGNORECASE) and self._list_labeled_files(split)
        ]

    def _select_train_split(self, test: str | None) -> str:
        matches = self._match_splits("^train(?!val)", "train")
        # "trainval" contains "val", so it needs a test split for evaluation.
        if self._match_splits("^test") and test in (None, "test"):
            matches = [*self._match_splits("^trainval")[:1], *matches[:1]]
        else:
            matches = matches[:1]
        splits = matches or [s for s in self.dataset_names if s != test] or list(self.dataset_names)
        return max(splits, key=lambda split: len(self._list_labeled_files(split)))

    def _find_eval_split(self, train: str) -> str | None:
        """Return the first evaluation split that leaves at least one image to train on."""
        prefers_test = "trainval" in train or self.reserves_validation
        patterns = ["^test", "^val"] if prefers_test else ["^val", "^test"]
        train_files = self._list_labeled_files(train)
        splits = self._match_splits(*patterns, r"[\W_](val|test)", "^dev|^eval")
        return next((s for s in splits if train_files & self._exclude_copies(train, s)), None)
