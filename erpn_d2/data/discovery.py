"""Format detection, and reading of all splits of a dataset."""

from pathlib import Path

from ..utils.garbage_collection import disable_gc
from .files import list_subdirectories
from .formats import READERS
from .formats.annotations import SplitAnnotations
from .formats.base import SPLIT_NAMES

_MAX_NESTING_DEPTH = 2  # as in download/VOCdevkit/VOC2007


@disable_gc()
def read_dataset(path: Path) -> dict[str, SplitAnnotations]:
    """Read a dataset with the first of `READERS` that detects its format.

    Args:
        path: the dataset directory, a directory whose only subdirectory contains the dataset,
            or one annotation file.
    Returns:
        The splits that have at least one image, by name.
    """
    if not path.exists():
        raise FileNotFoundError(f"Dataset path {path} does not exist")
    splits = _read_splits(path, _MAX_NESTING_DEPTH)
    if not splits:
        _check_near_matches(path)
        layouts = " or ".join(reader.layout_description for reader in READERS)
        raise ValueError(
            f"Found no dataset in {path}. Expected an extracted directory with {layouts}."
        )
    empty_names = [name for name, split in splits.items() if not split.images]
    splits = {name: split for name, split in splits.items() if split.images}
    if not any(len(split.boxes) for split in splits.values()):
        raise ValueError(f"No split of {path} contains an image with a ground-truth box")
    next(iter(splits.values())).add_issue("Skipped splits with no images", empty_names)
    # CVAT names the only split of an unsplit dataset "default".
    return {"all": splits["default"]} if list(splits) == ["default"] else splits


def _read_splits(path: Path, max_depth: int) -> dict[str, SplitAnnotations]:
    for reader in READERS:
        if sources := reader.detect_splits(path):
            return {name: reader.read_split(source) for name, source in sources.items()}
    subdirectories = list_subdirectories(path) if max_depth and path.is_dir() else []
    if splits := _read_split_directories(subdirectories):
        return splits
    return _read_splits(subdirectories[0], max_depth - 1) if len(subdirectories) == 1 else {}


def _read_split_directories(directories: list[Path]) -> dict[str, SplitAnnotations]:
    """Read each of `directories` that is named after a split as a dataset of its own."""
    splits, undetected = dict[str, SplitAnnotations](), []
    for directory in (path for path in directories if path.name.lower() in SPLIT_NAMES):
        inner_splits = _read_splits(directory, 0)
        if len(inner_splits) > 1:
            splits |= {f"{directory.name}_{name}": split for name, split in inner_splits.items()}
        elif inner_splits:
            (splits[directory.name],) = inner_splits.values()
        else:
            undetected.append(directory)
    for directory in undetected if splits else ():  # invalid labels must not pass for none
        _check_near_matches(directory)
    return splits


def _check_near_matches(path: Path, max_depth: int = _MAX_NESTING_DEPTH) -> None:
    for reader in reversed(READERS):  # the later formats have the more specific file names
        reader.check_near_match(path)
    subdirectories = list_subdirectories(path) if max_depth and path.is_dir() else []
    for directory in subdirectories:
        if len(subdirectories) == 1 or directory.name.lower() in SPLIT_NAMES:
            _check_near_matches(directory, max_depth - 1)


def merge_class_ids(splits: list[SplitAnnotations]) -> dict[str, int]:
    """Build the class list that all splits share.

    Returns:
        The dataset ID of each class name, in ascending order of ID. These are the IDs in the files
        if they are integers and equal in all splits, and otherwise 1, 2, ... in order of name.
    """
    class_ids = {name: i for name, i in splits[0].class_ids.items() if isinstance(i, int)}
    if all(split.class_ids == class_ids for split in splits):
        return dict(sorted(class_ids.items(), key=lambda item: item[1]))
    names = sorted({name for split in splits for name in split.class_ids})
    return {name: class_id for class_id, name in enumerate(names, start=1)}
