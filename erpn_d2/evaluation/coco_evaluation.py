"""The evaluator of COCO's average precision for boxes, masks and keypoints."""

import itertools
import json
import logging
import math
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import BoxMode
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from pycocotools.cocoeval import Params
from tabulate import tabulate

from ..checkpoint.file_names import DETECTIONS_FILE, PROPOSALS_FILE
from ..data.coco_export import get_category_ids
from ..utils.checks import check_int_range
from ..utils.files import atomic_write
from .coco_matching import Annotation, COCOMatcher
from .ground_truth import is_crowd, load_coco_ground_truth
from .precision_recall import compute_precision
from .protocol import COCO_MAX_DETECTIONS, IOU_50_INDEX, IOU_75_INDEX, resolve_max_detections

# For each task: its field in `Instances`, and its key in a COCO annotation.
_INSTANCE_FIELDS = {"bbox": "pred_boxes", "segm": "pred_masks", "keypoints": "pred_keypoints"}
_ANNOTATION_KEYS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}

logger = logging.getLogger("detectron2.erpn")


class AveragePrecisionEvaluator(DatasetEvaluator):
    """Computes `COCOEvaluator`'s results from "instances", without Detectron2's C++ extension.

    AP is 0 for a model without detections, and NaN for a class or area range without ground truth.
    See `build_evaluator` for the arguments.
    """

    def __init__(
        self,
        dataset_name: str,
        output_dir: str | None = None,
        *,
        max_detections: int | None = None,
        keypoint_sigmas: Sequence[float] = (),
    ) -> None:
        if max_detections is not None:
            check_int_range("max_detections", max_detections)
        self._dataset_name, self._output_dir = dataset_name, output_dir
        self._max_detections, self._keypoint_sigmas = max_detections, keypoint_sigmas
        self._coco = load_coco_ground_truth(dataset_name)
        self._category_ids = get_category_ids(dataset_name)
        self.reset()

    def reset(self) -> None:
        self._predictions: list[dict[str, Any]] = []

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            prediction = {"image_id": record["image_id"], "tasks": [], "detections": []}
            if "instances" in output:
                instances = output["instances"].to("cpu")
                prediction["tasks"] = [
                    task for task, field in _INSTANCE_FIELDS.items() if instances.has(field)
                ]
                if instances.has("pred_keypoints"):  # the conversion shifts them in place
                    instances.pred_keypoints = instances.pred_keypoints.clone()
                prediction["detections"] = instances_to_coco_json(instances, record["image_id"])
                for detection in prediction["detections"]:
                    detection["category_id"] = self._get_category_id(detection["category_id"])
            if "proposals" in output and self._output_dir:
                proposals = output["proposals"].to("cpu")
                prediction["boxes"] = proposals.proposal_boxes.tensor.float().numpy()
                prediction["objectness_logits"] = proposals.objectness_logits.float().numpy()
            self._predictions.append(prediction)

    def evaluate(self) -> dict[str, dict[str, float]]:
        predictions = list(itertools.chain(*comm.gather(self._predictions)))
        if not comm.is_main_process() or not predictions:
            return {}
        if self._output_dir:
            _save_predictions(self._output_dir, predictions)
        detections_by_image = self._group_detections(predictions)
        results = {}
        for task in predictions[0]["tasks"]:
            if not any(a.get(_ANNOTATION_KEYS[task]) for a in self._coco.anns.values()):
                logger.warning("%s has no ground truth for the %s task", self._dataset_name, task)
                if task != "bbox":
                    continue
            results[task] = self._evaluate_task(task, detections_by_image)
            table = tabulate(results[task].items(), [task, "%"], tablefmt="pipe", floatfmt=".2f")
            logger.info("Average precision on %s:\n%s", self._dataset_name, table)
        return results

    def _get_category_id(self, class_index: int) -> int:
        if class_index >= len(self._category_ids):
            raise ValueError(
                f"The model predicts class {class_index}, "
                f"but {self._dataset_name} has {len(self._category_ids)} classes"
            )
        return self._category_ids[class_index]

    def _group_detections(
        self, predictions: list[dict[str, Any]]
    ) -> dict[int | str, list[Annotation]]:
        detections_by_image: dict[int | str, list[Annotation]] = defaultdict(list)
        for prediction in predictions:
            image_id = prediction["image_id"]
            if prediction["detections"] and image_id not in self._coco.imgs:
                raise ValueError(f"image_id {image_id!r} is not in {self._dataset_name}")
            detections_by_image[image_id] += prediction["detections"]
        return detections_by_image

    def _evaluate_task(
        self, task: str, detections_by_image: Mapping[int | str, list[Annotation]]
    ) -> dict[str, float]:
        max_detection_count = max(map(len, detections_by_image.values()))
        limit = self._resolve_detection_limit(task, max_detection_count)
        sigmas = self._resolve_keypoint_sigmas() if task == "keypoints" else ()
        matcher = COCOMatcher(self._coco, task, limit, sigmas)
        ap_by_range = {  # each (classes, IoU thresholds)
            name: compute_precision(detections, len(matcher.class_indices)).mean(axis=2)
            for name, detections in matcher(detections_by_image).items()
        }
        ap = ap_by_range.pop("")
        groups = {"AP": ap, "AP50": ap[:, IOU_50_INDEX], "AP75": ap[:, IOU_75_INDEX]}
        groups |= {f"AP{name}": values for name, values in ap_by_range.items()}
        class_names = MetadataCatalog.get(self._dataset_name).thing_classes
        for class_name, category_id in zip(class_names, self._category_ids, strict=True):
            groups[f"AP-{class_name}"] = ap[matcher.class_indices[category_id]]
        return {
            metric: math.nan if np.isnan(values).all() else float(np.nanmean(values))
            for metric, values in groups.items()
        }

    def _resolve_detection_limit(self, task: str, max_detection_count: int) -> int:
        """Return the limit per image and class, and warn if it or the model's limit caps recall."""
        gt_counts = Counter(
            annotation["image_id"]
            for annotation in self._coco.anns.values()
            if not is_crowd(annotation) and (task != "keypoints" or annotation.get("num_keypoints"))
        )
        max_gt_count = max(gt_counts.values(), default=0)
        limit = resolve_max_detections(self._max_detections, max_gt_count, task)
        if limit < max_gt_count or COCO_MAX_DETECTIONS[task] <= max_detection_count < max_gt_count:
            logger.warning(
                "An image of %s has %d ground-truth instances, but at most %d detections per image "
                "are evaluated. Increase TEST.DETECTIONS_PER_IMAGE, the proposal counts or "
                "max_detections.",
                self._dataset_name,
                max_gt_count,
                min(limit, max_detection_count),
            )
        return limit

    def _resolve_keypoint_sigmas(self) -> Sequence[float]:
        keypoint_count = len(next(iter(self._coco.anns.values()))["keypoints"]) // 3
        if len(self._keypoint_sigmas) == keypoint_count:
            return self._keypoint_sigmas
        if len(self._keypoint_sigmas):
            raise ValueError(
                f"keypoint_sigmas must have {keypoint_count} values, one per keypoint, "
                f"got {len(self._keypoint_sigmas)}"
            )
        coco_sigmas = Params("keypoints").kpt_oks_sigmas
        if keypoint_count == len(coco_sigmas):
            return coco_sigmas
        return [coco_sigmas.mean()] * keypoint_count


def _save_predictions(output_dir: str, predictions: list[dict[str, Any]]) -> None:
    """Write `COCOEvaluator`'s files. Fast R-CNN training loads the proposal file."""
    PathManager.mkdirs(output_dir)
    if predictions[0]["tasks"]:
        detections = [d for prediction in predictions for d in prediction["detections"]]
        with _open_output_file(output_dir, DETECTIONS_FILE) as file:
            file.write(json.dumps(detections).encode())
    if "boxes" in predictions[0]:
        proposals = {
            "boxes": [prediction["boxes"] for prediction in predictions],
            "objectness_logits": [prediction["objectness_logits"] for prediction in predictions],
            "ids": [prediction["image_id"] for prediction in predictions],
            "bbox_mode": BoxMode.XYXY_ABS.value,
        }
        with _open_output_file(output_dir, PROPOSALS_FILE) as file:
            pickle.dump(proposals, file)


def _open_output_file(output_dir: str, file_name: str) -> AbstractContextManager[IO[bytes]]:
    path = os.path.join(output_dir, file_name)
    # A URI belongs to a PathManager handler, which may not support renaming.
    return PathManager.open(path, "wb") if "://" in path else atomic_write(Path(path))
