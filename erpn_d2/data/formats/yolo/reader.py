"""The `DatasetReader` for YOLO labels."""

import math
import re
from collections import defaultdict
from pathlib import Path

from ...files import find_subdirectory, list_files, normalize_name, read_bytes, read_text
from ..annotations import SplitAnnotations
from ..base import DatasetReader
from ..builder import SplitBuilder
from .layout import YOLOSource, find_yolo_sources, get_label_directory, list_images

_MAX_LABEL_MEGABYTES = 50
_MAX_COORDINATE = 2  # normalized; boxes can extend past the image, but pixel values are larger
_LABEL_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*[\d.e+]+([ \t]+[-+\d.,e]+){4}")


class YOLOReader(DatasetReader[YOLOSource]):
    """Reads the layouts of Ultralytics and Darknet, with boxes, polygons or oriented boxes."""

    layout_description = "YOLO labels"

    def detect_splits(self, path: Path) -> dict[str, YOLOSource]:
        sources = find_yolo_sources(path)
        # Other formats have lists of class names too.
        return sources if sources and (not path.is_dir() or _find_label_file(path)) else {}

    def check_near_match(self, path: Path) -> None:
        if path.is_dir() and (
            label_path := _find_label_file(find_subdirectory(path, "labels") or path, False)
        ):
            raise ValueError(
                f"{label_path} is a YOLO label file, but {path} has no class names. Add a "
                "data.yaml, or a classes.txt with one name per line."
            )

    def read_split(self, source: YOLOSource) -> SplitAnnotations:
        builder = SplitBuilder(source.class_names)
        names_by_directory, listed_paths = defaultdict(list), set()
        for location in source.locations:
            image_paths = list_images(source, location)
            if not location.is_dir():
                listed_paths.update(image_paths)
            for image_path in dict.fromkeys(image_paths):
                directory, _, name = image_path.rpartition("/")
                names_by_directory[directory].append(name)
        for directory, names in names_by_directory.items():
            label_paths = _index_labels(get_label_directory(directory, source.root))
            if not any(_get_stem(name) in label_paths for name in names):
                label_paths = _index_labels(directory) | label_paths
            _add_images(builder, source, directory, names, label_paths)
            for label_path in (
                () if f"{directory}/{names[0]}" in listed_paths else label_paths.values()
            ):
                if _is_label_file(label_path):
                    raise ValueError(f"{label_path} has no image in {directory}")
        return builder.build(keeps_class_order=True)


def _get_stem(name: str) -> str:
    return normalize_name(name.rpartition(".")[0])


def _index_labels(directory: str) -> dict[str, str]:
    names = list_files(Path(directory), (".txt",)) if Path(directory).is_dir() else []
    return {_get_stem(name): f"{directory}/{name}" for name in names}


def _is_label_file(path: str | Path) -> bool:
    return bool(_LABEL_PATTERN.match(read_bytes(path, _MAX_LABEL_MEGABYTES)))


def _find_label_file(directory: Path, recursive: bool = True) -> Path | None:
    names = list_files(directory, (".txt",), recursive=recursive or directory.name == "labels")
    return next(filter(_is_label_file, (directory / name for name in names)), None)


def _add_images(
    builder: SplitBuilder,
    source: YOLOSource,
    directory: str,
    names: list[str],
    label_paths: dict[str, str],
) -> None:
    """Add the images `names` of `directory`, and remove their files from `label_paths`."""
    used_paths: dict[str, str] = {}
    for name in names:
        stem, image_path = _get_stem(name), f"{directory}/{name}"
        if stem in used_paths:
            raise ValueError(f"{used_paths[stem]} matches several images in {directory}")
        if not (label_path := label_paths.pop(stem, None)):
            builder.add_image(image_path, image_path)
            builder.issues["Took images with no label file as background"].append(image_path)
            continue
        used_paths[stem] = label_path
        index = builder.add_image(image_path, label_path)
        lines = read_text(label_path, _MAX_LABEL_MEGABYTES).splitlines()
        for number, line in enumerate(lines, start=1):
            try:
                if texts := line.replace(",", ".").split():
                    _add_label(builder, source, index, list(map(float, texts)))
            except ValueError as error:
                raise ValueError(f"{label_path}, line {number}: {error}") from error
        if source.has_keypoints:
            builder.issues["Read only the boxes of pose labels"].append(label_path)


def _add_label(builder: SplitBuilder, source: YOLOSource, index: int, values: list[float]) -> None:
    class_index, class_count = values[0], len(source.class_names)
    if not (0 <= class_index < class_count and class_index.is_integer()):
        raise ValueError(
            f"the class index must be below {class_count}, the number of names in "
            f"{source.names_path}; got {class_index:g}"
        )
    # A sixth value is a confidence or a track ID.
    is_box = len(values) in (5, 6) or (source.has_keypoints and len(values) > 4)
    if not is_box and (len(values) < 7 or len(values) % 2 == 0):
        raise ValueError(
            f"expected a class index with a box or a polygon, got {len(values)} values"
        )
    coordinates = values[1:5] if is_box else values[1:]
    if max(coordinates) > _MAX_COORDINATE or not math.isfinite(sum(coordinates)):
        raise ValueError(f"coordinates must be fractions of the image size, got {coordinates[:8]}")
    name, (_, _, width, height) = source.class_names[int(class_index)], builder.images[index]
    if is_box:
        x, y, w, h = coordinates
        corners = (
            (x - w / 2) * width,
            (y - h / 2) * height,
            (x + w / 2) * width,
            (y + h / 2) * height,
        )
        builder.add_box(index, name, corners)
    else:
        coordinates[::2] = [x * width for x in coordinates[::2]]
        coordinates[1::2] = [y * height for y in coordinates[1::2]]
        builder.add_polygon(index, name, coordinates)
