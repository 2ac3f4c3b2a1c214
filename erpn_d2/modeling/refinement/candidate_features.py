"""SVM features and labels of candidate proposals, which are sorted by descending score."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.boxes import (
    box_area,
    compute_intersection_and_union,
    get_box_sizes,
    get_recall_thresholds,
    match_boxes,
)
from ..proposal_generator.structures import PaddedProposals

FEATURE_COUNT = 9

_MIN_LOGIT = -12.0


def extract_features(candidates: PaddedProposals, image_sizes_wh: Tensor) -> Tensor:
    """Return (N, M, D) features: each box's logit, shape and overlap with the other candidates.

    The head scores anchors independently, so its logit does not reflect whether a higher-ranked
    box covers the same object.
    """
    boxes, logits = candidates.boxes, candidates.logits.clamp(min=_MIN_LOGIT)
    intersections, unions = compute_intersection_and_union(
        boxes[:, :, None], boxes[:, None]
    )  # (N, M, M)
    probs = candidates.logits.sigmoid()[:, None]  # of the other box; 0 for padding
    ious = intersections / unions
    # The lower triangle pairs each box with the higher-ranked boxes.
    higher_ious = ious.tril(-1)
    higher_intersections = intersections.tril(-1) * probs
    areas = box_area(boxes).clamp(min=1)
    log_sizes = get_box_sizes(boxes).clamp(min=1).log()
    features = [
        logits,
        (log_sizes - image_sizes_wh.log()[:, None]).mean(dim=2),
        log_sizes[..., 0] - log_sizes[..., 1],
        higher_ious.amax(dim=2),
        (higher_ious * probs).amax(dim=2),
        higher_ious.square().sum(dim=2).log1p(),
        higher_intersections.amax(dim=2) / areas,  # is contained in a higher-ranked box
        (higher_intersections / areas[:, None]).amax(dim=2),  # contains a higher-ranked box
        (ious.square() * probs).sum(dim=2).add(1e-9).log() - F.logsigmoid(logits),
    ]
    return torch.stack(features, dim=2)


def label_candidates(candidates: PaddedProposals, gt_boxes: Tensor) -> dict[str, Tensor]:
    """Compute each candidate's contribution to average recall (AR).

    Args:
        gt_boxes: (N, G, 4).
    Returns:
        Three (N, M) fields of the sample bank.
        "coverage": fraction of AR's IoU thresholds reached with the matched ground-truth box.
        "labels": +1 if no higher-ranked candidate covers that box as well, else -1; 0 for padding.
        "object": ID of that box. It is the index of the box's first candidate, so it is below M.
    """
    max_ious, matched_gt_indices = match_boxes(candidates.boxes, gt_boxes)
    reaches_threshold = max_ious[..., None] >= get_recall_thresholds(max_ious.device)
    valid_mask = candidates.valid_mask
    coverage = reaches_threshold.mean(dim=2, dtype=torch.float32) * valid_mask
    has_same_gt = matched_gt_indices[:, :, None] == matched_gt_indices[:, None]
    previous_coverage = (has_same_gt * coverage[:, None]).tril(-1).amax(dim=2)
    return {
        "labels": torch.where(coverage > previous_coverage, 1.0, -1.0) * valid_mask,
        "coverage": coverage,
        "object": has_same_gt.int().argmax(dim=2),
    }
