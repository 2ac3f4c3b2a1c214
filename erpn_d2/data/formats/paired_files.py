"""Layouts with one annotation file per image, paired by stem: those of VOC and LabelMe."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..files import find_subdirectory, list_files, list_subdirectories, normalize_name
from ..images import IMAGE_SUFFIXES
from .base import SPLIT_NAMES
from .split_lists import read_split_lists

_ANNOTATION_DIRECTORIES = ("Annotations", "labels", "xmls", "jsons")
_IMAGE_DIRECTORIES = ("JPEGImages", "images", "data", "imgs")


class PairedFormat(NamedTuple):
    """How to recognize the annotation files of a format."""

    name: str  # for messages
    suffix: str
    is_annotation_file: Callable[[Path], bool]
    is_suffix_sufficient: bool  # whether a file with an image's stem is taken without a check


class PairedFiles:
    """The annotation files and images of a directory. The names inside the files are unreliable.

    Attributes:
        annotation_files: paths relative to `annotation_directory`, by normalized stem.
        image_files: paths relative to `image_directory`, by normalized stem.
    """

    def __init__(self, directory: Path, file_format: PairedFormat) -> None:
        self.directory, self.file_format = directory, file_format
        self.annotation_directory = self.image_directory = directory
        self.annotation_files: dict[str, str] = {}
        self.image_files: dict[str, str] = {}
        self._twin_images: dict[str, list[str]] = defaultdict(list)
        candidates = [find_subdirectory(directory, name) for name in _ANNOTATION_DIRECTORIES]
        candidates.insert(1, directory)
        for candidate in filter(None, candidates):
            if not self.annotation_files:
                self._index_files(candidate)

    def get_annotation_path(self, stem: str) -> str:
        """Return the path of the annotation file for `stem`, or where it is expected."""
        name = self.annotation_files.get(stem, stem + self.file_format.suffix)
        return f"{self.annotation_directory}/{name}"

    def get_image_path(self, stem: str, declared_name: str | None = None) -> str:
        """Return the path of the image for `stem`. `declared_name` selects among several."""
        names = [self.image_files[stem]] if stem in self.image_files else []
        if stem in self._twin_images:
            names += self._twin_images[stem]
            suffix = Path(declared_name or "").suffix.strip().lower()
            names = [name for name in names if Path(name).suffix.lower() == suffix] or names
        if len(names) != 1:
            raise ValueError(
                f"{self.get_annotation_path(stem)} requires exactly one image named {stem} in "
                f"{self.image_directory}, found {'several' if names else 'none'}"
            )
        return f"{self.image_directory}/{names[0]}"

    def list_unused_files(self, used_stems: set[str]) -> dict[str, list[str]]:
        """Return the files whose stem is not in `used_stems`, by the description of their issue."""
        kind, annotations = self.file_format.name, self.annotation_files
        is_flat = self.annotation_directory == self.directory
        nested = (
            list_files(self.directory, (self.file_format.suffix,), recursive=True)
            if is_flat
            else []
        )
        return {
            f"Skipped {kind} files that are in no split list": [
                name for stem, name in annotations.items() if stem not in used_stems
            ],
            f"Skipped images with no {kind} file": [
                name
                for stem, name in self.image_files.items()
                if stem not in used_stems and stem not in annotations
            ],
            f"Skipped {kind} files in subdirectories": [name for name in nested if "/" in name],
        }

    def _index_files(self, annotation_directory: Path) -> None:
        file_format, is_nested = self.file_format, annotation_directory != self.directory
        names = list_files(annotation_directory, (file_format.suffix,), recursive=is_nested)
        if not names:
            return
        self.annotation_directory = annotation_directory
        files = {normalize_name(name.rpartition(".")[0]): name for name in names}
        self._index_images(files)
        is_recognized = file_format.is_suffix_sufficient
        # A file without an image can be unrelated, such as a tool's settings.
        for stem, name in list(files.items()):
            if not is_recognized or stem not in self.image_files:
                if file_format.is_annotation_file(annotation_directory / name):
                    is_recognized = True
                elif stem not in self.image_files:
                    del files[stem]
        self.annotation_files = files if is_recognized else {}

    def _index_images(self, annotation_files: dict[str, str]) -> None:
        """Index the candidate directory whose images match the most annotation files."""
        candidates = [find_subdirectory(self.directory, name) for name in _IMAGE_DIRECTORIES]
        candidates += [self.annotation_directory, self.directory]
        listings = {}  # {directory: {relative path: stem}}
        for directory in dict.fromkeys(filter(None, candidates)):
            names = list_files(directory, IMAGE_SUFFIXES, recursive=directory != self.directory)
            listings[directory] = {name: normalize_name(name.rpartition(".")[0]) for name in names}
        self.image_directory = max(
            listings, key=lambda path: len(annotation_files.keys() & listings[path].values())
        )
        self.image_files.clear()
        self._twin_images.clear()
        for name, stem in listings[self.image_directory].items():
            if self.image_files.setdefault(stem, name) != name:
                self._twin_images[stem].append(name)


class PairedSource(NamedTuple):
    """The files of one split."""

    files: PairedFiles
    stems: list[str]
    list_path: Path | None  # the split list that has `stems`
    issues: Mapping[str, Sequence[str]]


def find_paired_sources(directory: Path, file_format: PairedFormat) -> dict[str, PairedSource]:
    """Return the source of each split, defined by split lists or else by subdirectories."""
    if not directory.is_dir():
        return {}
    files = PairedFiles(directory, file_format)
    if files.annotation_files:
        known_stems = files.annotation_files.keys() | files.image_files.keys()
        split_lists = read_split_lists(directory, known_stems, file_format.suffix)
        return _build_sources(files, split_lists or _split_by_subdirectory(files))
    subdirectories = list_subdirectories(directory)
    if not any(path.name.lower() in SPLIT_NAMES for path in subdirectories):
        return {}
    sources: dict[str, PairedSource] = {}
    for path in subdirectories:
        files = PairedFiles(path, file_format)
        if files.annotation_files:
            sources |= _build_sources(files, {path.name: (None, sorted(files.annotation_files))})
    return sources


def _split_by_subdirectory(files: PairedFiles) -> dict[str, tuple[Path | None, list[str]]]:
    """Split `Annotations/train/` from `Annotations/val/`. Any other layout has the split "all"."""
    stems = sorted(files.annotation_files)
    splits: dict[str, tuple[Path | None, list[str]]] = {}
    for stem in stems:
        name, separator, _ = stem.partition("/")
        if not separator or name.lower() not in SPLIT_NAMES:
            return {"all": (None, stems)}
        splits.setdefault(name, (None, []))[1].append(stem)
    return splits


def _build_sources(
    files: PairedFiles, splits: Mapping[str, tuple[Path | None, list[str]]]
) -> dict[str, PairedSource]:
    # Unused files belong to no split. Only the first split reports them, to avoid duplicates.
    issues = files.list_unused_files({stem for _, stems in splits.values() for stem in stems})
    return {
        name: PairedSource(files, stems, list_path, {} if index else issues)
        for index, (name, (list_path, stems)) in enumerate(splits.items())
    }


def check_list_entry(source: PairedSource, stem: str) -> None:
    """Raise `ValueError` if the split list names `stem`, but it has no annotation file."""
    if stem not in source.files.annotation_files:
        missing_count = sum(other not in source.files.annotation_files for other in source.stems)
        raise ValueError(
            f"The split list {source.list_path} is out of date: {missing_count} of its "
            f"{len(source.stems)} entries have no annotation file, such as {stem}, for which "
            f"{source.files.get_annotation_path(stem)} does not exist. Update or delete the list."
        )
