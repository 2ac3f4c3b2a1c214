"""Matching one image's detections and proposals to its ground truth.

Every metric, in the evaluators and in the report, is computed from these matches.

Shapes: D detections, K proposals, G ground-truth instances, T IoU thresholds, L proposal limits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances

from ..layers import iou
from .protocol import IOU_THRESHOLDS


class CandidatePairs(NamedTuple):
    """A sparse (D, G) IoU matrix: the same-class pairs that reach the lowest IoU threshold."""

    detection_indices: np.ndarray
    gt_indices: np.ndarray
    ious: np.ndarray


class DetectionLabels(NamedTuple):
    """The label of each detection at each IoU threshold; a false positive has neither flag."""

    matched_gt_indices: np.ndarray  # (D, T); -1 if unmatched
    true_positives: np.ndarray  # (D, T) bool
    ignored: np.ndarray  # (D, T) bool


def rank_detections(scores: np.ndarray, classes: np.ndarray, max_per_class: int) -> np.ndarray:
    """Return the indices of each class's top `max_per_class` detections, by descending score."""
    order = np.argsort(-scores, kind="stable")
    if len(order) > max_per_class:
        for class_index in np.flatnonzero(np.bincount(classes) > max_per_class):
            order = np.delete(order, np.flatnonzero(classes[order] == class_index)[max_per_class:])
    return order


def find_candidate_pairs(
    classes: np.ndarray,
    gt_classes: np.ndarray,
    compute_ious: Callable[[np.ndarray, np.ndarray], np.ndarray],
    protocol: str = "coco",
) -> CandidatePairs:
    """Find the pairs of a detection and a ground-truth instance that can match.

    Args:
        classes: (D,) classes of the detections, sorted by descending score.
        gt_classes: (G,) ground-truth classes.
        compute_ious: maps the detection indices and ground-truth indices of one class to their
            matrix of box IoU, mask IoU or keypoint similarity.
        protocol: a key of `RECALL_THRESHOLDS`.
    """
    pairs = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for class_index in set(classes.tolist()) & set(gt_classes.tolist()):
        (detection_indices,) = (classes == class_index).nonzero()
        (gt_indices,) = (gt_classes == class_index).nonzero()
        ious = compute_ious(detection_indices, gt_indices)
        if protocol != "coco":
            # VOC considers only a detection's highest IoU, and requires IoU > threshold, not >=.
            is_highest = np.arange(len(gt_indices)) == ious.argmax(axis=1)[:, None]
            ious = np.nextafter(ious, 0) * is_highest
        rows, columns = (ious >= IOU_THRESHOLDS[0]).nonzero()
        pairs.append((detection_indices[rows], gt_indices[columns], ious[rows, columns]))
    return CandidatePairs(*map(np.concatenate, zip(*pairs, strict=True)))


def match_detections(
    pairs: CandidatePairs, gt_ignored: np.ndarray, gt_reusable: np.ndarray, out_of_range: np.ndarray
) -> DetectionLabels:
    """Match detections greedily by descending score, with the same result as `COCOeval`.

    Args:
        pairs: the result of `find_candidate_pairs`.
        gt_ignored: (G,) mask of the instances that are not evaluated. Detections that match one
            are ignored.
        gt_reusable: (G,) mask of the instances that can match several detections (crowd and
            difficult ones).
        out_of_range: (D,) mask of the detections outside the evaluated area range. They are
            ignored if unmatched.
    """
    detection_indices, gt_indices, ious = pairs
    matched_gt_indices = np.full((len(out_of_range), len(IOU_THRESHOLDS)), -1)
    # A detection prefers an evaluated instance, then the higher IoU, then the higher index.
    order = np.lexsort((-gt_indices, -ious, gt_ignored[gt_indices], detection_indices))
    candidates = list(zip(*(values[order].tolist() for values in pairs), strict=True))
    is_reusable = gt_reusable.tolist()
    for matches, threshold in zip(matched_gt_indices.T, IOU_THRESHOLDS.tolist(), strict=True):
        candidates = [candidate for candidate in candidates if candidate[2] >= threshold]
        if not candidates:
            break
        last_matched_index, used_gt_indices = -1, set()
        for detection_index, gt_index, _ in candidates:
            if detection_index != last_matched_index and gt_index not in used_gt_indices:
                matches[detection_index], last_matched_index = gt_index, detection_index
                if not is_reusable[gt_index]:
                    used_gt_indices.add(gt_index)
    is_matched = matched_gt_indices >= 0
    # The appended element makes index -1 valid in an image without ground truth.
    matches_ignored_gt = np.concatenate([gt_ignored, [False]])[matched_gt_indices]
    ignored = np.where(is_matched, matches_ignored_gt, out_of_range[:, None])
    return DetectionLabels(matched_gt_indices, is_matched & ~ignored, ignored)


def compute_proposal_ious(
    gt_boxes: np.ndarray, proposals: Instances, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the IoU of (G, 4) `gt_boxes` with the top `max_count` proposals.

    Returns:
        The (K, 4) proposal boxes by descending objectness, and the (G, K) IoU matrix.
    """
    order = proposals.objectness_logits.argsort(descending=True, stable=True)
    boxes = proposals.proposal_boxes.tensor[order[:max_count]].cpu()
    return boxes.numpy(), iou(torch.from_numpy(gt_boxes).float()[:, None], boxes[None]).numpy()


def match_proposals(ious: np.ndarray, limits: Sequence[int]) -> np.ndarray:
    """Match proposals one-to-one by descending IoU, with the same result as `COCOEvaluator`.

    Unlike `match_detections`, the recall protocol uses neither scores nor a threshold.

    Args:
        ious: (G, K) IoU matrix, with the proposals sorted by descending objectness.
        limits: the L numbers of top proposals to match.

    Returns:
        (G, L) IoU of each ground-truth box with its matched proposal; 0 if unmatched.
    """
    counts = [min(limit, ious.shape[1]) for limit in limits]
    matched_ious = {count: _match_by_iou(ious[:, :count]) for count in set(counts)}
    return np.array([matched_ious[count] for count in counts]).T


def _match_by_iou(ious: np.ndarray) -> np.ndarray:
    matched_ious = np.zeros(len(ious), np.float32)
    unmatched_indices = np.arange(len(ious))
    while ious.size and ious.max() > 0:
        # All pairs that are the maximum of both their row and their column match in one pass.
        best_columns = ious.argmax(axis=1)
        is_mutual = ious.argmax(axis=0)[best_columns] == np.arange(len(ious))
        matched_ious[unmatched_indices[is_mutual]] = ious[is_mutual, best_columns[is_mutual]]
        ious = np.delete(ious[~is_mutual], best_columns[is_mutual], axis=1)
        unmatched_indices = unmatched_indices[~is_mutual]
    return matched_ious
