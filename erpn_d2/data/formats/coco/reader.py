"""The `DatasetReader` for COCO JSON.

N: number of annotations.
"""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...files import normalize_class_name
from ...images import read_image_size
from ..annotations import ImageEntry, SplitAnnotations
from ..base import DatasetReader
from ..image_paths import ImagePathResolver
from ..masks import add_masks, compute_mask_box
from ..repair import check_pixel_coordinates, repair_boxes
from ..rotation import enclose_rotated_boxes, parse_rotation
from .keypoints import attach_label_studio_keypoints, merge_keypoints, parse_keypoints
from .layout import COCOSource, find_directory_sources, find_file_sources, has_coco_keys
from .masks import parse_mask
from .parser import RLE, Annotation, Attributes, COCOFile, Id, read_coco_file


class COCOReader(DatasetReader[COCOSource]):
    """Reads COCO's layout and the exports of CVAT, FiftyOne, Label Studio and Roboflow."""

    layout_description = "COCO JSON"

    def detect_splits(self, path: Path) -> dict[str, COCOSource]:
        if path.is_dir():
            sources = find_directory_sources(path)
            # Other formats have JSON files too, such as the notes.json beside YOLO labels.
            return sources if any(has_coco_keys(s.json_path) for s in sources.values()) else {}
        return find_file_sources(path) if path.suffix.lower() == ".json" else {}

    def check_near_match(self, path: Path) -> None:
        for source in find_directory_sources(path).values() if path.is_dir() else ():
            read_coco_file(source.json_path)

    def read_split(self, source: COCOSource) -> SplitAnnotations:
        coco = read_coco_file(source.json_path)
        if source.keypoints_path:
            merge_keypoints(coco, read_coco_file(source.keypoints_path))
        unmatched_files = attach_label_studio_keypoints(coco)
        try:
            images, mismatched_sizes = _read_images(coco, source.image_directories)
            split = _build_split(coco, images)
        except ValueError as error:
            raise ValueError(f"{source.json_path}: {error}") from error
        names = [image.file_name for image in coco.images]
        split.add_issue("Dropped keypoints that are inside no box", unmatched_files)
        del coco  # reduces peak memory
        repair_boxes(split, lambda index: f"{names[index]} in {source.json_path}", mismatched_sizes)
        return split


def _read_images(
    coco: COCOFile, image_directories: list[Path]
) -> tuple[list[ImageEntry], dict[int, tuple[float, float]]]:
    """Sort `coco.images` by ID, locate each file and validate its declared size.

    Returns:
        The images and, by image index, the declared sizes that ignore the EXIF orientation.
    """
    for image in coco.images:
        image.id = _normalize_id(image.id)
    if not all(isinstance(image.id, int) for image in coco.images):
        for image in coco.images:
            image.id = str(image.id)
    coco.images.sort(key=lambda image: image.id)
    resolver = ImagePathResolver(image_directories)
    entries = []
    mismatched_sizes: dict[int, tuple[float, float]] = {}
    for index, image in enumerate(coco.images):
        path = resolver.resolve_path(image.file_name)
        width, height, is_transposed = read_image_size(path)
        declared_size = image.width or width, image.height or height
        if declared_size != (width, height):
            if not is_transposed or declared_size != (height, width):
                raise ValueError(
                    f"the declared size of {path} is {declared_size[0]:g}x{declared_size[1]:g}, "
                    f"but its actual size is {width}x{height}"
                )
            mismatched_sizes[index] = declared_size
        entries.append(ImageEntry(image.id, path, width, height))
    return entries, mismatched_sizes


def _normalize_id(value: Id) -> Id:
    is_integer_string = isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,17}", value)
    return int(value) if is_integer_string else value


def _build_split(coco: COCOFile, images: list[ImageEntry]) -> SplitAnnotations:
    annotations = coco.annotations
    image_indices = _map_ids_to_indices(
        "image_id", [image.id for image in images], [a.image_id for a in annotations]
    )
    class_ids, class_indices = _parse_categories(coco)
    masks: list[Any] = []
    if any(annotation.segmentation for annotation in annotations):
        masks = [
            parse_mask(annotation, images[index])
            for annotation, index in zip(annotations, image_indices.tolist(), strict=True)
        ]
        for annotation, mask in zip(annotations, masks, strict=True):
            if mask and not annotation.bbox:
                annotation.bbox = compute_mask_box(mask)
    boxes = _parse_boxes(annotations)
    areas = np.array([annotation.area or math.nan for annotation in annotations])
    areas = np.where(areas > 0, areas, abs(boxes[:, 2] * boxes[:, 3]))
    enclose_rotated_boxes(boxes, _parse_angles(annotations))
    ignore_mask = np.array([a.ignore or (a.iscrowd and _is_crowd(a)) for a in annotations], bool)
    split = SplitAnnotations(images, class_ids, image_indices, class_indices, boxes, ignore_mask)
    split.extra_fields["area"] = areas
    add_masks(split, masks)
    if any(annotation.keypoints for annotation in annotations):
        keypoints, split.metadata = parse_keypoints(coco)
        split.extra_fields["keypoints"] = np.fromiter(keypoints, object)
    return split


def _is_crowd(annotation: Annotation) -> bool:
    """For an annotation with `iscrowd`, which CVAT sets on each brush mask because it is RLE."""
    attributes = annotation.attributes
    if isinstance(attributes, Attributes) and isinstance(annotation.segmentation, RLE):
        return attributes.occluded is None or attributes.is_crowd in (True, "true", "True", "1")
    return True


def _map_ids_to_indices(key: str, defined_ids: list[Id], referenced_ids: list[Id]) -> np.ndarray:
    """Return the (N,) index in `defined_ids` of each referenced ID. 7 and "7" are equal."""
    index_by_string = {str(value): index for index, value in enumerate(defined_ids)}
    if len(index_by_string) < len(defined_ids):
        duplicate = next(v for i, v in enumerate(defined_ids) if index_by_string[str(v)] != i)
        raise ValueError(f"duplicate {key} {duplicate!r}")
    index_by_id = {value: index_by_string.get(str(value), -1) for value in set(referenced_ids)}
    indices = np.fromiter(
        map(index_by_id.__getitem__, referenced_ids), np.int32, len(referenced_ids)
    )
    for row in np.flatnonzero(indices < 0):
        raise ValueError(f"annotations[{row}] has the unknown {key} {referenced_ids[row]!r}")
    return indices


def _parse_categories(coco: COCOFile) -> tuple[dict[str, Id], np.ndarray]:
    """Return the ID of each class name, and the (N,) class indices.

    Unused supercategories, such as the one that Roboflow adds, are not classes.
    """
    categories = coco.categories
    category_indices = _map_ids_to_indices(
        "category_id", [c.id for c in categories], [a.category_id for a in coco.annotations]
    )
    used_mask = np.bincount(category_indices, minlength=len(categories)) > 0
    supercategories = {c.supercategory for c in categories if c.supercategory != c.name}
    names = [normalize_class_name(str(category.name)) for category in categories]
    class_ids = {
        name: _normalize_id(category.id)
        for name, category, is_used in zip(names, categories, used_mask, strict=True)
        if is_used or category.name not in supercategories
    }
    if "" in class_ids:
        raise ValueError(f"the category with id {class_ids['']!r} has an empty name")
    index_by_name = {name: index for index, name in enumerate(class_ids)}
    category_to_class = np.array([index_by_name.get(name, -1) for name in names], np.int32)
    return class_ids, category_to_class[category_indices]


def _parse_angles(annotations: list[Annotation]) -> dict[int, float]:
    """Return the angle in degrees of each rotated box, by row index."""
    return {
        row: angle
        for row, annotation in enumerate(annotations)
        if isinstance(annotation.attributes, Attributes)
        # CVAT exports a rotated ellipse as a mask, whose box is already axis-aligned.
        and not annotation.segmentation
        and (angle := parse_rotation(annotation.attributes.rotation))
    }


def _parse_boxes(annotations: list[Annotation]) -> np.ndarray:
    """Return the (N, 4) XYWH boxes."""
    nan_box = (math.nan,) * 4
    rows = (a.bbox if a.bbox and len(a.bbox) == 4 else nan_box for a in annotations)
    boxes = np.fromiter(itertools.chain.from_iterable(rows), float).reshape(-1, 4)
    for row in np.flatnonzero(~np.isfinite(boxes).all(axis=1)):
        box = annotations[row].bbox
        raise ValueError(f"annotations[{row}].bbox must be four finite numbers, got {box}")
    check_pixel_coordinates(boxes)
    return boxes
