"""Text files that list the images of each split: those of VOC, VoTT and PaddleDetection."""

import re
from collections.abc import Container
from pathlib import Path

from ..files import find_subdirectory, list_files, normalize_name, read_list_file
from ..images import IMAGE_SUFFIXES
from .base import SPLIT_NAMES

_PRESENCE_FLAG = re.compile(r"\s(-1|0|1)$")  # in a per-class list
_PER_CLASS_NAME = re.compile(rf".+_({'|'.join(SPLIT_NAMES)})", re.IGNORECASE)
_SUFFIXES = "|".join(map(re.escape, IMAGE_SUFFIXES))
_MAX_PATH_COMPONENTS = 32


def read_split_lists(
    directory: Path, known_stems: Container[str], annotation_suffix: str
) -> dict[str, tuple[Path | None, list[str]]]:
    """Return the list file and the unique stems of each split, by split name.

    Args:
        known_stems: the normalized stems of the dataset's files.
    """
    image_sets = find_subdirectory(directory, "ImageSets")
    main = image_sets and find_subdirectory(image_sets, "Main")
    # The end of a line's first path. PaddleDetection follows an image with its annotation file.
    path_end = re.compile(rf"({_SUFFIXES}|{re.escape(annotation_suffix)})([\s,]|$)", re.IGNORECASE)
    for list_directory in filter(None, [main, image_sets, directory]):
        splits: dict[str, tuple[Path | None, list[str]]] = {}
        per_class_splits: dict[str, tuple[Path | None, list[str]]] = {}
        for name in list_files(list_directory, (".txt",)):
            path, split = list_directory / name, name[:-4]
            is_split_name = split.lower() in SPLIT_NAMES
            if not is_split_name and list_directory != main:
                continue
            lines = read_list_file(path)
            stems = [_parse_stem(line, known_stems, path_end) for line in lines]
            has_flags = all(_PRESENCE_FLAG.search(x) and x not in known_stems for x in lines)
            if is_split_name or (not has_flags and stems[0] in known_stems):  # CVAT allows any name
                splits[split] = path, stems
            elif lines and has_flags and (match := _PER_CLASS_NAME.fullmatch(split)):
                per_class_splits.setdefault(match[1], (path, []))[1].extend(stems)
        splits |= {name: value for name, value in per_class_splits.items() if name not in splits}
        if splits:
            return {
                name: (path, list(dict.fromkeys(stems))) for name, (path, stems) in splits.items()
            }
    return {}


def _parse_stem(line: str, known_stems: Container[str], path_end: re.Pattern[str]) -> str:
    """Return the known stem that `line` refers to, or else the likeliest one."""
    line = normalize_name(line.replace("\\", "/"))
    if line in known_stems:
        return line
    line = _PRESENCE_FLAG.sub("", line).rstrip().strip('"')
    paths = [line, *(line[: match.start()] for match in path_end.finditer(line))]
    for path in paths[:_MAX_PATH_COMPONENTS]:
        components = path.split("/")[-_MAX_PATH_COMPONENTS:]
        for start in range(len(components)):
            if (stem := "/".join(components[start:])) in known_stems:
                return stem
    return paths[:2][-1]
