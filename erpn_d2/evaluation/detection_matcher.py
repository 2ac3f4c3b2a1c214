"""Matching a model's output boxes to a dataset, image by image, into `Matches`.

Shapes: D detections, G evaluated ground-truth boxes, T IoU thresholds, L proposal limits.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.structures import Instances
from pycocotools import mask as mask_utils

from .ground_truth import GroundTruth, is_crowd, load_records_by_id
from .matches import PROPOSAL_LIMITS, Matches
from .matching import (
    DetectionLabels,
    compute_proposal_ious,
    find_candidate_pairs,
    match_detections,
    match_proposals,
    rank_detections,
)
from .protocol import IOU_50_INDEX, IOU_THRESHOLDS, is_in_area_range, resolve_max_detections

NEAREST_PROPOSAL_LIMIT = 100


class ImageMatch(NamedTuple):
    """The matches of one image. Detections are sorted by descending score."""

    image_id: int | str
    ground_truth: GroundTruth
    boxes: np.ndarray | None  # (D, 4) XYXY; None for a proposal-only model
    scores: np.ndarray  # (D,)
    classes: np.ndarray  # (D,)
    true_positives: np.ndarray  # (D, T) bool
    ignored: np.ndarray  # (D, T) bool
    matched_gt_indices: np.ndarray  # (D,) into `ground_truth` for a TP at IoU 0.5; otherwise -1
    proposal_count: int  # -1 if the model outputs no proposals
    proposal_ious: np.ndarray  # (G, L) IoU with the matched proposal
    nearest_proposals: np.ndarray  # (G, 4) highest IoU among the top NEAREST_PROPOSAL_LIMIT


class DetectionMatcher:
    """Matches boxes by the protocol that `build_evaluator` selects for the dataset.

    Args:
        dataset_name: a registered dataset.
        max_detections: see `build_evaluator`.
    """

    def __init__(self, dataset_name: str, max_detections: int | None = None) -> None:
        self.records = load_records_by_id(dataset_name)
        metadata = MetadataCatalog.get(dataset_name)
        self.class_names = list(metadata.thing_classes)
        if metadata.get("evaluator_type") == "pascal_voc":
            self.protocol, self._max_detections = f"voc{metadata.year}", sys.maxsize
        else:
            gt_counts = [
                sum(not is_crowd(annotation) for annotation in record.get("annotations", []))
                for record in self.records.values()
            ]
            max_gt_count = max(gt_counts, default=0)
            self.protocol = "coco"
            self._max_detections = resolve_max_detections(max_detections, max_gt_count, "bbox")

    def __call__(self, image_id: int | str, output: Mapping[str, Any]) -> ImageMatch:
        """Match an `output` with "instances", "proposals" or both, in original image pixels."""
        ground_truth = GroundTruth.from_record(self.records[image_id])
        boxes, scores, classes = self._get_ranked_detections(output.get("instances"))
        labels = self._label_detections(boxes, classes, ground_truth)
        tp_gt_indices = np.where(labels.true_positives, labels.matched_gt_indices, -1)

        gt_boxes, proposals = ground_truth.boxes[~ground_truth.ignored], output.get("proposals")
        ious, nearest_proposals = np.empty((len(gt_boxes), 0)), np.empty((0, 4), np.float32)
        if proposals is not None and len(proposals):
            proposal_boxes, ious = compute_proposal_ious(gt_boxes, proposals, max(PROPOSAL_LIMITS))
            nearest_proposals = proposal_boxes[ious[:, :NEAREST_PROPOSAL_LIMIT].argmax(axis=1)]
        return ImageMatch(
            image_id=image_id,
            ground_truth=ground_truth,
            boxes=boxes if "instances" in output else None,
            scores=scores,
            classes=classes,
            true_positives=labels.true_positives,
            ignored=labels.ignored,
            matched_gt_indices=tp_gt_indices[:, IOU_50_INDEX].copy(),  # a view would retain (D, T)
            proposal_count=-1 if proposals is None else len(proposals),
            proposal_ious=match_proposals(ious, PROPOSAL_LIMITS),
            nearest_proposals=nearest_proposals,
        )

    def collect_matches(self, images: Iterable[ImageMatch]) -> Matches:
        """Concatenate the matches of `images`, which may be in any order."""
        # Sorting by id also aligns the images of different models for a paired bootstrap.
        images = sorted(images, key=lambda image: image.image_id)
        gt_classes = [image.ground_truth.classes[~image.ground_truth.ignored] for image in images]

        def concatenate_field(name: str, dtype: type, row_shape: Sequence[int] = ()) -> np.ndarray:
            arrays = (getattr(image, name) for image in images)
            return np.concatenate([np.empty((0, *row_shape), dtype), *arrays])

        indices = np.arange(len(images), dtype=np.int32)
        return Matches(
            protocol=self.protocol,
            has_detections=any(image.boxes is not None for image in images),
            max_proposal_count=max((image.proposal_count for image in images), default=-1),
            class_names=np.array(self.class_names, str),
            image_ids=np.array([str(image.image_id) for image in images], str),
            image_indices=indices.repeat([len(image.scores) for image in images]),
            classes=concatenate_field("classes", np.int32),
            scores=concatenate_field("scores", np.float32),
            true_positives=concatenate_field("true_positives", bool, IOU_THRESHOLDS.shape),
            ignored=concatenate_field("ignored", bool, IOU_THRESHOLDS.shape),
            gt_image_indices=indices.repeat([len(classes) for classes in gt_classes]),
            gt_classes=np.concatenate([np.empty(0, np.int32), *gt_classes]),
            proposal_ious=concatenate_field("proposal_ious", np.float32, [len(PROPOSAL_LIMITS)]),
        )

    def _get_ranked_detections(
        self, instances: Instances | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if instances is None:
            return np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32)
        boxes = instances.pred_boxes.tensor.float().numpy(force=True)
        scores = instances.scores.float().numpy(force=True)
        classes = instances.pred_classes.int().numpy(force=True)
        order = rank_detections(scores, classes, self._max_detections)
        return boxes[order], scores[order], classes[order]

    def _label_detections(
        self, boxes: np.ndarray, classes: np.ndarray, ground_truth: GroundTruth
    ) -> DetectionLabels:
        boxes, gt_boxes = _convert_to_xywh(boxes), _convert_to_xywh(ground_truth.boxes)
        crowd = ground_truth.crowd.astype(np.uint8)

        def compute_ious(indices: np.ndarray, gt_indices: np.ndarray) -> np.ndarray:
            return mask_utils.iou(boxes[indices], gt_boxes[gt_indices], crowd[gt_indices])

        pairs = find_candidate_pairs(classes, ground_truth.classes, compute_ious, self.protocol)
        # COCO ignores a box whose area is negative or NaN; VOC counts it as a false positive.
        out_of_range = ~is_in_area_range(boxes[:, 2] * boxes[:, 3], "") & (self.protocol == "coco")
        return match_detections(pairs, ground_truth.ignored, ground_truth.ignored, out_of_range)


def _convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    return np.hstack([boxes[:, :2], box_sizes]).astype(float)
