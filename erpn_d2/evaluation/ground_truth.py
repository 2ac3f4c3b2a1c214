"""Loading ground truth, from a dataset's records or in COCO format."""

import contextlib
import io
import json
from typing import Any, NamedTuple, Self

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager
from pycocotools.coco import COCO

from ..data.coco_export import MetadataWithJSON, convert_to_coco, is_ignored


class GroundTruth(NamedTuple):
    """The G ground-truth boxes of one image."""

    boxes: np.ndarray  # (G, 4) XYXY
    classes: np.ndarray  # (G,)
    crowd: np.ndarray  # (G,) bool
    ignored: np.ndarray  # (G,) bool: crowd or difficult

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Convert the annotations of a record in Detectron2's dataset format."""
        annotations = record.get("annotations", [])
        boxes = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYXY_ABS) for a in annotations]
        return cls(
            boxes=np.array(boxes, float).reshape(-1, 4),
            classes=np.array([a["category_id"] for a in annotations], np.int32),
            crowd=np.array([is_crowd(a) for a in annotations], bool),
            ignored=np.array([is_ignored(a) for a in annotations], bool),
        )


def is_crowd(annotation: dict[str, Any]) -> bool:
    """Distinguish crowd regions from difficult boxes, which also have `iscrowd` 1."""
    return bool(annotation.get("iscrowd")) and not annotation.get("difficult")


def load_records_by_id(dataset_name: str) -> dict[int | str, dict[str, Any]]:
    """Return the records of a registered dataset, keyed by "image_id"."""
    return {record["image_id"]: record for record in DatasetCatalog.get(dataset_name)}


def load_coco_ground_truth(dataset_name: str) -> COCO:
    """Load a registered dataset in COCO format.

    The dataset's JSON file is preferred to its records, because it has the official mask areas.

    Returns:
        A COCO index whose annotations all have "area", and "num_keypoints" with "keypoints".
    """
    metadata = MetadataCatalog.get(dataset_name)
    path = None if isinstance(metadata, MetadataWithJSON) else metadata.get("json_file")
    # COCOEvaluator stores the path of its converted copy, which may be stale, in the metadata.
    if path is None or str(path).endswith(f"{dataset_name}_coco_format.json"):
        content = convert_to_coco(dataset_name)
    else:
        if metadata.get("thing_dataset_id_to_contiguous_id") is None:
            DatasetCatalog.get(dataset_name)  # Detectron2's loader adds the classes to the metadata
        with PathManager.open(path, "rb") as file:
            content = json.load(file)
    for index, annotation in enumerate(content.setdefault("annotations", [])):
        annotation["id"] = index  # the file's ids may be missing or repeated
        annotation.setdefault("area", annotation["bbox"][2] * annotation["bbox"][3])
        if "keypoints" in annotation:
            visibilities = annotation["keypoints"][2::3]
            annotation.setdefault("num_keypoints", sum(value > 0 for value in visibilities))
    coco = COCO()
    coco.dataset = content
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco
