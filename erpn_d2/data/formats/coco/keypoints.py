"""Conversion of COCO keypoints to Detectron2's dataset format."""

import math
import re
from collections import defaultdict
from typing import Any

from .parser import Annotation, COCOFile

_BOX_MARGIN = 0.1  # how far a keypoint may be outside its box, relative to the box size
_LEFT_PATTERN = re.compile(r"left|(?<![a-z])l(?![a-z])", re.IGNORECASE)


def merge_keypoints(coco: COCOFile, keypoints_file: COCOFile) -> None:
    """Copy keypoints into `coco` from `person_keypoints_*.json`, which repeats the same IDs."""
    keypoints = {(a.image_id, a.id, a.bbox): a.keypoints for a in keypoints_file.annotations}
    for annotation in coco.annotations:
        key = annotation.image_id, annotation.id, annotation.bbox
        annotation.keypoints = keypoints.get(key, annotation.keypoints)
    keypoint_names = {category.name: category.keypoints for category in keypoints_file.categories}
    for category in coco.categories:
        category.keypoints = keypoint_names.get(category.name, category.keypoints)


def attach_label_studio_keypoints(coco: COCOFile) -> list[str]:
    """Move the keypoints of Label Studio's pseudo-class "default" to the box that contains them.

    Returns:
        The file name of each image whose keypoints no box contains. They are dropped.
    """
    category = next((c for c in coco.categories if c.name == "default" and c.keypoints), None)
    if category is None:
        return []
    instances = [a for a in coco.annotations if a.category_id != category.id]
    if not instances or any(annotation.keypoints for annotation in instances):
        return []
    instances_by_image = defaultdict(list)
    for annotation in instances:
        if len(annotation.bbox or ()) == 4:
            instances_by_image[annotation.image_id].append(annotation)
    file_names, unmatched_files = {image.id: image.file_name for image in coco.images}, []
    for annotation in coco.annotations:
        if annotation.category_id == category.id and annotation.keypoints:
            candidates = [
                candidate
                for candidate in instances_by_image[annotation.image_id]
                if not candidate.keypoints and _contains_keypoints(candidate, annotation.keypoints)
            ]
            if candidates:
                smallest = min(candidates, key=lambda a: math.prod((a.bbox or ())[2:]))
                smallest.keypoints = annotation.keypoints
            else:
                unmatched_files.append(file_names.get(annotation.image_id, "an unknown image"))
    coco.annotations = instances
    coco.categories.remove(category)
    for other_category in coco.categories:
        other_category.keypoints = category.keypoints
    return unmatched_files


def _contains_keypoints(annotation: Annotation, keypoints: list[float]) -> bool:
    left, top, width, height = annotation.bbox or ()
    return all(
        abs(x - left - width / 2) <= (0.5 + _BOX_MARGIN) * width
        and abs(y - top - height / 2) <= (0.5 + _BOX_MARGIN) * height
        for x, y, visibility in zip(*(keypoints[i::3] for i in range(3)), strict=False)
        if visibility
    )


def parse_keypoints(coco: COCOFile) -> tuple[list[list[float]], dict[str, Any]]:
    """Validate the keypoints of all annotations, and pad them to equal length.

    Returns:
        The flattened (x, y, visibility) triples of each annotation, padded with unlabeled
        keypoints, and the `keypoint_names` and `keypoint_flip_map` metadata.
    """
    max_length = max(len(annotation.keypoints or ()) for annotation in coco.annotations)
    padding = [0.0] * max_length
    rows = []
    for index, annotation in enumerate(coco.annotations):
        values = annotation.keypoints or []
        if len(values) % 3 or not math.isfinite(sum(values)):
            raise ValueError(
                f"annotations[{index}].keypoints must be finite (x, y, visibility) triples, "
                f"got {values}"
            )
        # COCO stores pixel indices; Detectron2 expects the coordinates of pixel centers.
        centered = [value + 0.5 * (i % 3 < 2) for i, value in enumerate(values)]
        rows.append(centered + padding[len(values) :] if values else padding)
    name_lists = {tuple(map(str, c.keypoints)) for c in coco.categories if c.keypoints}
    names = list(name_lists.pop()) if len(name_lists) == 1 else []
    if 3 * len(names) != max_length:
        names = [str(number) for number in range(1, max_length // 3 + 1)]
    return rows, {"keypoint_names": names, "keypoint_flip_map": _build_flip_map(names)}


def _build_flip_map(names: list[str]) -> list[tuple[str, str]]:
    by_lowercase_name = {name.lower(): name for name in names}
    flip_map = []
    for name in filter(_LEFT_PATTERN.search, names):
        flipped = _LEFT_PATTERN.sub(lambda match: "right" if len(match[0]) > 1 else "r", name)
        if flipped.lower() in by_lowercase_name:
            flip_map.append((name, by_lowercase_name[flipped.lower()]))
    return flip_map
