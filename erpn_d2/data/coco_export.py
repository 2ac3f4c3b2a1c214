"""Conversion of a registered dataset to COCO JSON, the ground-truth format of COCO evaluation."""

import functools
import json
import tempfile
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.catalog import Metadata
from detectron2.structures import BoxMode

from ..utils.garbage_collection import disable_gc


class MetadataWithJSON(Metadata):
    """Metadata that writes a temporary `json_file` on first access.

    Without `json_file`, `COCOEvaluator` reuses a possibly stale file in its output directory.
    """

    @functools.cached_property
    def json_file(self) -> str:
        descriptor, path = tempfile.mkstemp(".json", dir=_get_temporary_directory().name)
        with open(descriptor, "w") as file:
            file.write(json.dumps(convert_to_coco(self.name)))
        return path


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="erpn_datasets_")


def get_category_ids(name: str) -> list[int]:
    """Return the dataset ID of each class of the dataset `name`, indexed by contiguous ID."""
    metadata = MetadataCatalog.get(name)
    id_map = metadata.get("thing_dataset_id_to_contiguous_id")
    return sorted(id_map, key=id_map.get) if id_map else list(range(len(metadata.thing_classes)))


def get_xywh_box(annotation: dict[str, Any]) -> list[float]:
    """Return the `bbox` of an annotation dict in `BoxMode.XYWH_ABS`."""
    box = [float(value) for value in annotation["bbox"]]
    return BoxMode.convert(box, BoxMode(annotation["bbox_mode"]), BoxMode.XYWH_ABS)


def is_ignored(annotation: dict[str, Any]) -> bool:
    """Return whether an annotation dict is a crowd or difficult, which evaluation ignores."""
    return bool(annotation.get("iscrowd") or annotation.get("difficult"))


@disable_gc()
def convert_to_coco(name: str) -> dict[str, Any]:
    """Convert a registered dataset to the content of a COCO JSON file.

    Args:
        name: a dataset in Detectron2's dataset format, with `thing_classes` metadata.
    Returns:
        A JSON-serializable dict. Difficult annotations have `iscrowd` and `difficult` set to 1.
    """
    records = DatasetCatalog.get(name)  # first, because some loaders populate the metadata
    category_ids, class_names = get_category_ids(name), MetadataCatalog.get(name).thing_classes
    images = []
    annotations: list[dict[str, Any]] = []
    for record in records:
        image = {key: record[key] for key in ("file_name", "width", "height") if key in record}
        images.append({**image, "id": record["image_id"]})
        for annotation in record.get("annotations", []):
            entry = _convert_annotation(annotation)
            entry["id"] = len(annotations) + 1  # pycocotools treats ID 0 as "unmatched"
            entry["image_id"] = record["image_id"]
            entry["category_id"] = category_ids[annotation["category_id"]]
            annotations.append(entry)
    categories = [
        {"id": category_id, "name": class_name}
        for category_id, class_name in zip(category_ids, class_names, strict=True)
    ]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def _convert_annotation(annotation: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a COCO annotation, except for the IDs."""
    box = get_xywh_box(annotation)
    area = float(annotation.get("area", box[2] * box[3]))
    entry: dict[str, Any] = {"bbox": box, "area": area, "iscrowd": int(is_ignored(annotation))}
    if annotation.get("difficult"):
        entry["difficult"] = 1
    mask = annotation.get("segmentation")
    if isinstance(mask, dict) and isinstance(mask["counts"], bytes):
        entry["segmentation"] = {**mask, "counts": mask["counts"].decode()}
    elif mask is not None:
        entry["segmentation"] = mask
    if "keypoints" in annotation:
        # Detectron2 stores the coordinates of pixel centers; COCO expects pixel indices.
        keypoints = np.reshape(annotation["keypoints"], (-1, 3)) - (0.5, 0.5, 0)
        entry["keypoints"] = keypoints.ravel().tolist()
        entry["num_keypoints"] = int((keypoints[:, 2] > 0).sum())
    return entry
