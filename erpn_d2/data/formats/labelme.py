"""The `DatasetReader` for LabelMe, which saves one JSON file per image."""

import base64
import io
import math
from pathlib import Path

import msgspec
import numpy as np

from ..decoding import ImageDecoder
from ..files import normalize_name, read_bytes
from .annotations import SplitAnnotations
from .base import DatasetReader
from .builder import SplitBuilder, parse_declared_size
from .json_files import read_json
from .masks import build_ellipse_polygon, encode_mask_crop
from .paired_files import PairedFormat, PairedSource, check_list_entry, find_paired_sources

_MAX_MEGABYTES = 1500  # a file can embed its image
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip", "cuboid")


class _Shape(msgspec.Struct, gc=False):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # early versions have only polygons
    group_id: int | str | None = None
    mask: str | None = None  # a PNG file in Base64, of the region between the two points
    difficult: bool | None = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def _is_labelme_file(path: Path) -> bool:
    return b'"shapes"' in read_bytes(path, _MAX_MEGABYTES)


_FORMAT = PairedFormat("JSON", ".json", _is_labelme_file, False)


class LabelMeReader(DatasetReader[PairedSource]):
    """Reads rectangles, polygons, circles and masks, also those of X-AnyLabeling."""

    layout_description = "LabelMe JSON files"

    def detect_splits(self, path: Path) -> dict[str, PairedSource]:
        return find_paired_sources(path, _FORMAT)

    def read_split(self, source: PairedSource) -> SplitAnnotations:
        files, builder = source.files, SplitBuilder(issues=source.issues)
        for stem in source.stems:
            check_list_entry(source, stem)
            json_path = files.get_annotation_path(stem)
            content = read_json(json_path, _LabelMeFile, "LabelMe", _MAX_MEGABYTES)
            size = parse_declared_size(content.image_width, content.image_height)
            index = builder.add_image(
                files.get_image_path(stem, content.image_path), json_path, size
            )
            for number, shape in enumerate(content.shapes, start=1):
                try:
                    if not _add_shape(builder, index, shape):
                        builder.issues["Skipped points and lines"].append(json_path)
                except (OSError, ValueError, OverflowError) as error:
                    raise ValueError(f"{json_path}: shape {number}: {error}") from error
        return builder.build()


def _add_shape(builder: SplitBuilder, image_index: int, shape: _Shape) -> bool:
    """Return False for a shape that has no area."""
    name, points, kind = str(shape.label), shape.points, (shape.shape_type or "polygon")
    kind = normalize_name(kind).lower()
    if kind in _TYPES_WITHOUT_AREA:
        return False
    if kind == "polygon":
        polygon = [value for point in points for value in point]
        builder.add_polygon(image_index, name, polygon, shape.group_id)
        return True
    if kind not in ("rectangle", "oriented_rectangle", "rotation", "circle", "mask"):
        raise ValueError(f"unknown shape_type {shape.shape_type!r}")
    xs, ys = zip(*points, strict=True) if points else ((), ())
    if len(points) < 2 or not math.isfinite(sum(xs) + sum(ys)):
        raise ValueError(f"a {kind} needs at least 2 finite points, got {points}")
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        builder.add_polygon(
            image_index, name, build_ellipse_polygon(complex(*points[0]), radius, radius)
        )
    elif kind == "mask" and shape.mask:
        crop = np.asarray(
            ImageDecoder(io.BytesIO(base64.b64decode(shape.mask))).decode().convert("L")
        )
        mask = encode_mask_crop(crop > 0, int(min(xs)), int(min(ys)), builder.images[image_index])
        builder.add_mask(image_index, name, mask)
    else:
        corners = min(xs), min(ys), max(xs), max(ys)
        builder.add_box(image_index, name, corners, is_difficult=bool(shape.difficult))
    return True
