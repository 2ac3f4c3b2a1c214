"""The interface that each annotation format implements."""

import re
from abc import ABC, abstractmethod
from pathlib import Path

from .annotations import SplitAnnotations

# File and directory names, in lowercase, that identify a split.
SPLIT_NAMES = (
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "trainval",
    "test",
    "testing",
    "default",
)


def parse_split_name(path: Path) -> str:
    """Return the split that a file such as `train_labels.csv` is named after, or else its stem."""
    names = [word for word in re.split(r"[\W_]+", path.stem) if word.lower() in SPLIT_NAMES]
    return names[0] if len(names) == 1 else path.stem


def name_split_files(paths: list[Path]) -> dict[str, Path]:
    """Key annotation files by `parse_split_name`; by stem if that is not unique. One is "all"."""
    names = list(map(parse_split_name, paths))
    if len(names) == 1 and names[0].lower() not in SPLIT_NAMES:
        return {"all": paths[0]}
    if len(set(names)) < len(names):
        names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Two of {', '.join(map(str, paths))} have the same split name; "
            "pass one file as the dataset path"
        )
    return dict(zip(names, paths, strict=True))


class DatasetReader[Source](ABC):
    """Reader of one annotation format. `Source` is its description of the files of one split.

    Attributes:
        layout_description: the supported layouts, for the error raised if no reader matches.
    """

    layout_description: str

    @abstractmethod
    def detect_splits(self, path: Path) -> dict[str, Source]:
        """Locate the files of each split.

        Args:
            path: an existing directory or file.
        Returns:
            The source of each split, by split name; empty if `path` is not in this format.
        """

    @abstractmethod
    def read_split(self, source: Source) -> SplitAnnotations:
        """Parse and validate one split.

        Args:
            source: a value returned by `detect_splits`.
        Returns:
            The annotations, after `repair_boxes`.
        Raises:
            ValueError: a file is invalid. The message contains its path.
        """

    def check_near_match(self, path: Path) -> None:  # noqa: B027
        """Raise a `ValueError` with the cause if `path`, which is undetected, almost matches."""
