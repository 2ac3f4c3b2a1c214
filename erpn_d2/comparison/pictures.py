"""Drawing the ground truth and each model's detections on a few evaluation images."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog
from PIL import Image

from ..checkpoint.file_names import DETECTIONS_FILE
from ..data import read_image
from ..data.dataset_images import has_gt_boxes
from ..inference.filtering import DEFAULT_THRESHOLD
from ..report import draw_detections
from ..report.rendering import THUMBNAIL_SIZE
from ..run_directory import Run

_IMAGE_COUNT = 3


def draw_pictures(dataset_name: str, runs: Mapping[str, Run]) -> dict[str, dict[str, np.ndarray]]:
    """Return the `pictures` of `write_comparison`, for evenly spaced images with objects."""
    records = list(filter(has_gt_boxes, DatasetCatalog.get(dataset_name))) if runs else []
    records = records[:: max(1, len(records) // _IMAGE_COUNT)][:_IMAGE_COUNT]
    image_ids = {record["image_id"] for record in records}
    detections = {name: _load_detections(run, image_ids) for name, run in runs.items()}
    pictures = {}
    for record in records:
        classes, image = (
            next(iter(runs.values())).classes or [],
            Image.fromarray(read_image(record["file_name"])),
        )
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        panels = {"Ground truth": record["annotations"]}
        panels |= {
            name: [d for d in rows if d["image_id"] == record["image_id"]]
            for name, rows in detections.items()
        }
        row = {}
        for title, annotations in panels.items():
            boxes = (
                np.reshape([a["bbox"] for a in annotations], (-1, 4))
                * image.width
                / record["width"]
            )
            boxes[:, 2:] += boxes[:, :2]
            indices = [annotation["category_id"] for annotation in annotations]
            row[title] = draw_detections(
                np.asarray(image), boxes, [classes[i] for i in indices], indices
            )
        pictures[PurePath(record["file_name"]).name] = row
    return pictures


def _load_detections(run: Run, image_ids: set[Any]) -> list[dict[str, Any]]:
    """Return those above the run's threshold, with class indices as `category_id`."""
    path = run.folder / DETECTIONS_FILE
    threshold = run.thresholds.best_f1 if run.thresholds else DEFAULT_THRESHOLD
    return [
        detection | {"category_id": (run.category_ids or []).index(detection["category_id"])}
        for detection in (json.loads(path.read_bytes()) if path.is_file() else [])
        if detection["image_id"] in image_ids and detection["score"] >= threshold
    ]
