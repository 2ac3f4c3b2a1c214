"""Platt scaling of detection scores to the probability of a true positive at IoU 0.5."""

import numpy as np
import torch
from torch import Tensor

from ..evaluation.matching import find_candidate_pairs, match_detections
from ..evaluation.protocol import IOU_50_INDEX
from ..layers import iou
from ..modeling.roi_heads.postprocessing import PaddedDetections
from .views import Labels

_PRIOR_STRENGTH = 2.0  # towards a slope of 1 and an intercept of 0, which matters for few samples
_SLOPE_RANGE = 0.25, 8.0  # positive, so the ranking stays; bounded, so no score saturates
_ITERATION_COUNT = 200


def label_detections(detections: PaddedDetections, labels: Labels) -> tuple[Tensor, Tensor]:
    """Return the (D,) logits of one image's detections, and 1 for each true positive, else 0."""
    boxes, scores, classes = (x[detections.valid_mask] for x in vars(detections).values())
    ious = iou(boxes[:, None], labels.boxes).cpu().numpy()
    pairs = find_candidate_pairs(
        classes.cpu().numpy(), labels.classes.cpu().numpy(), lambda i, j: ious[np.ix_(i, j)]
    )
    gt_mask, detection_mask = np.zeros(len(labels.boxes), bool), np.zeros(len(boxes), bool)
    true_positives = match_detections(pairs, gt_mask, gt_mask, detection_mask).true_positives
    return scores.logit(eps=1e-6), torch.from_numpy(true_positives[:, IOU_50_INDEX]).to(scores)


def fit_calibration(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the slope and the intercept of a logistic regression of (D,) `targets` on `logits`."""
    x = torch.stack([logits, torch.ones_like(logits)], dim=1).double()
    weights = prior = x.new_tensor([1, 0])
    # A bound of the Hessian: unlike Newton's steps, these never overshoot.
    curvature = x.T @ x / 4 + _PRIOR_STRENGTH * torch.eye(2, device=x.device)
    for _ in range(_ITERATION_COUNT):
        gradient = x.T @ ((x @ weights).sigmoid() - targets) + _PRIOR_STRENGTH * (weights - prior)
        weights = weights - torch.linalg.solve(curvature, gradient)
    return torch.stack([weights[0].clamp(*_SLOPE_RANGE), weights[1]]).float()
