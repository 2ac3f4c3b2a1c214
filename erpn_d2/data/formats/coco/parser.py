"""The schema and parser of COCO JSON files."""

from pathlib import Path
from typing import Any

import msgspec

from ..json_files import read_json

MAX_JSON_MEGABYTES = 4000

Id = int | str


class RLE(msgspec.Struct, gc=False):
    size: tuple[int, int]  # (height, width)
    counts: list[int] | str


class Attributes(msgspec.Struct, gc=False):
    rotation: Any = None
    occluded: Any = None  # CVAT writes it for every shape
    is_crowd: Any = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    id: Id | None = None
    area: float | None = None
    iscrowd: bool | int | None = None
    ignore: bool | int | None = None
    segmentation: tuple[list[float] | float, ...] | RLE | None = None
    keypoints: list[float] | None = None
    # CVAT writes an object; other tools use the same key for any type.
    attributes: Attributes | list[Any] | str | float | bool | None = None


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: str | int | None = None
    keypoints: list[str | int] | None = None


class COCOFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] = []  # a competition's test split has none


def read_coco_file(path: Path) -> COCOFile:
    return read_json(path, COCOFile, "COCO", MAX_JSON_MEGABYTES)
