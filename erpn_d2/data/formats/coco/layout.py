"""Discovery of the JSON files and image directories of a COCO dataset."""

import re
from pathlib import Path
from typing import NamedTuple

from ...files import find_subdirectory, list_files, list_subdirectories, read_bytes
from ..base import SPLIT_NAMES
from ..image_paths import get_dataset_directory, list_image_directories
from .parser import MAX_JSON_MEGABYTES

_KEYPOINTS_PREFIX = "person_keypoints_"
_FILE_PREFIXES = ("instances_", _KEYPOINTS_PREFIX)  # in priority order


class COCOSource(NamedTuple):
    """The files of one split."""

    json_path: Path
    image_directories: list[Path]  # in search order
    keypoints_path: Path | None = None


def find_directory_sources(directory: Path) -> dict[str, COCOSource]:
    """Return the source of each split in `directory`, by split name.

    The layouts are tried in order: COCO's and CVAT's `annotations/instances_SPLIT.json`,
    Roboflow's one subdirectory per split, and JSON files with arbitrary names.
    """
    json_paths = _list_json_files(directory)
    json_paths += _list_json_files(find_subdirectory(directory, "annotations"))
    for prefix in _FILE_PREFIXES:
        paths = [path for path in json_paths if path.name.startswith(prefix)]
        if paths and [path.parent for path in paths] != [directory]:
            return {
                _parse_split_name(path): _build_source(directory, path, with_keypoints=True)
                for path in paths
            }
    if sources := _find_subdirectory_sources(directory):
        return sources
    paths = _filter_coco_files(json_paths)
    if len(paths) == 1:
        return {"all": _build_source(directory, paths[0])}
    if len({_parse_split_name(path) for path in paths}) < len(paths):
        raise ValueError(
            f"Two of {', '.join(map(str, paths))} have the same split name; "
            "pass one JSON file as the dataset path"
        )
    return {_parse_split_name(path): _build_source(directory, path) for path in paths}


def find_file_sources(json_path: Path) -> dict[str, COCOSource]:
    """Return the single split of a dataset that is specified by its JSON file."""
    split = _parse_split_name(json_path) if json_path.name.startswith(_FILE_PREFIXES) else "all"
    return {split: _build_source(get_dataset_directory(json_path), json_path)}


def has_coco_keys(path: Path) -> bool:
    """Return whether a JSON file has a list of images or annotations, without parsing it."""
    content = read_bytes(path, MAX_JSON_MEGABYTES).replace(b"\0", b"")  # JSON may be UTF-16
    return bool(re.search(rb'"(images|annotations)"\s*:\s*\[', content))


def _find_subdirectory_sources(directory: Path) -> dict[str, COCOSource]:
    sources = {}
    for subdirectory in list_subdirectories(directory):
        paths = _list_json_files(subdirectory)
        candidates = [path for path in paths if path.name.lower() == "_annotations.coco.json"]
        if not candidates and subdirectory.name.lower() in SPLIT_NAMES:
            candidates = _filter_coco_files(paths)
        if len(candidates) == 1:
            image_directories = [
                *(subdirectory / name for name in ("", "images", "data")),
                directory,
            ]
            sources[subdirectory.name] = COCOSource(candidates[0], image_directories)
    return sources


def _list_json_files(directory: Path | None) -> list[Path]:
    return [directory / name for name in list_files(directory, (".json",))] if directory else []


def _filter_coco_files(paths: list[Path]) -> list[Path]:
    """Drop unrelated JSON files.

    A single file, or one named after a split, is always kept so that its errors are reported.
    """
    if len(paths) == 1:
        return paths
    return [
        path
        for path in paths
        if _parse_split_name(path).lower() in SPLIT_NAMES or has_coco_keys(path)
    ]


def _parse_split_name(path: Path) -> str:
    return re.sub(f"^({'|'.join(_FILE_PREFIXES)}|annotations_)|_annotations$", "", path.stem)


def _build_source(directory: Path, json_path: Path, *, with_keypoints: bool = False) -> COCOSource:
    split = _parse_split_name(json_path)
    image_directories = list_image_directories(directory, split)
    keypoints_path = json_path.with_name(f"{_KEYPOINTS_PREFIX}{split}.json")
    has_keypoints = with_keypoints and keypoints_path != json_path and keypoints_path.is_file()
    return COCOSource(json_path, image_directories, keypoints_path if has_keypoints else None)
