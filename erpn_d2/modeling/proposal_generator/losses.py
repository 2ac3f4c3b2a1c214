"""Losses of the first stage.

A loss is called with a `DensePrediction` and an `Assignment`, and returns two scalars: the
objectness loss and the box loss.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.utils.registry import Registry
from torch import Tensor

from ...config import DEFAULTS, to_kwargs
from ...layers import generalized_iou
from ...layers.boxes import box_area, encode_boxes
from ...layers.padding import batched_gather
from ...utils.checks import check_range
from .structures import Assignment, DensePrediction

LOSS_REGISTRY = Registry("ERPN_LOSS")

_SMALL_BOX_SCALE = 64  # input pixels; below it, a box's weight is inversely proportional to scale
_MAX_SCALE_WEIGHT = 4


def _compute_cross_entropy(dense: DensePrediction, assignment: Assignment) -> Tensor:
    losses = F.binary_cross_entropy_with_logits(
        dense.logits, assignment.objectness_targets, reduction="none"
    )
    return losses * assignment.loss_mask


@LOSS_REGISTRY.register()
class VarifocalLoss:
    """Varifocal loss on objectness and GIoU loss on boxes. Both weight small boxes higher.

    Args:
        alpha: weight of the negatives.
        gamma: focusing exponent, which down-weights easy negatives.
        box_weight: weight of the GIoU loss.
    """

    @configurable
    def __init__(
        self,
        *,
        alpha: float = DEFAULTS.ERPN.VARIFOCAL_LOSS.ALPHA,
        gamma: float = DEFAULTS.ERPN.VARIFOCAL_LOSS.GAMMA,
        box_weight: float = DEFAULTS.ERPN.VARIFOCAL_LOSS.BOX_WEIGHT,
    ) -> None:
        check_range("MODEL.ERPN.VARIFOCAL_LOSS.ALPHA", alpha, 0, above=True)
        check_range("MODEL.ERPN.VARIFOCAL_LOSS.GAMMA", gamma, 0)
        check_range("MODEL.ERPN.VARIFOCAL_LOSS.BOX_WEIGHT", box_weight, 0)
        self.alpha = alpha
        self.gamma = gamma
        self.box_weight = box_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return to_kwargs(cfg.MODEL.ERPN.VARIFOCAL_LOSS)

    def __call__(self, dense: DensePrediction, assignment: Assignment) -> tuple[Tensor, Tensor]:
        targets, positive_indices = assignment.objectness_targets, assignment.positive_indices
        focal_weights = torch.where(
            targets > 0, targets, self.alpha * dense.logits.detach().sigmoid() ** self.gamma
        )
        gt_scales = box_area(assignment.matched_gt_boxes).clamp(min=1).sqrt()
        scale_weights = (_SMALL_BOX_SCALE / gt_scales).clamp(max=_MAX_SCALE_WEIGHT)
        anchor_weights = torch.ones_like(targets).scatter_reduce(
            1, positive_indices, assignment.valid_mask * scale_weights, "amax"
        )
        losses = anchor_weights * focal_weights * _compute_cross_entropy(dense, assignment)
        objectness_loss = losses.sum() / (anchor_weights * targets).sum().clamp(min=1)

        box_weights = assignment.valid_mask * gt_scales.rsqrt()
        pred_boxes = dense.decode_boxes(positive_indices)
        giou_losses = 1 - generalized_iou(pred_boxes, assignment.matched_gt_boxes)
        box_loss = (box_weights * giou_losses).sum() / box_weights.sum().clamp(min=1e-6)
        return objectness_loss, self.box_weight * box_loss


@LOSS_REGISTRY.register()
class LogLoss:
    """RPN's loss: mean log loss over the sampled anchors, and smooth L1 loss on the deltas.

    Args:
        box_weight: weight of the box loss; the paper's lambda.
        box_normalizer: divisor of the box loss per image; the paper's N_reg.
        smooth_l1_beta: transition point between the L2 and L1 ranges.
    """

    @configurable
    def __init__(
        self,
        *,
        box_weight: float = DEFAULTS.ERPN.LOG_LOSS.BOX_WEIGHT,
        box_normalizer: float = DEFAULTS.ERPN.LOG_LOSS.BOX_NORMALIZER,
        smooth_l1_beta: float,
    ) -> None:
        check_range("MODEL.ERPN.LOG_LOSS.BOX_WEIGHT", box_weight, 0)
        check_range("MODEL.ERPN.LOG_LOSS.BOX_NORMALIZER", box_normalizer, 0, above=True)
        check_range("MODEL.RPN.SMOOTH_L1_BETA", smooth_l1_beta, 0)
        self.box_weight = box_weight
        self.box_normalizer = box_normalizer
        self.smooth_l1_beta = smooth_l1_beta

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "box_weight": cfg.MODEL.ERPN.LOG_LOSS.BOX_WEIGHT,
            "box_normalizer": cfg.MODEL.ERPN.LOG_LOSS.BOX_NORMALIZER,
            "smooth_l1_beta": cfg.MODEL.RPN.SMOOTH_L1_BETA,
        }

    def compute_anchor_losses(self, dense: DensePrediction, assignment: Assignment) -> Tensor:
        """Return the (N, R) objectness loss per anchor; 0 outside `assignment.loss_mask`."""
        return _compute_cross_entropy(dense, assignment)

    def __call__(self, dense: DensePrediction, assignment: Assignment) -> tuple[Tensor, Tensor]:
        sample_count = assignment.loss_mask.sum().clamp(min=1)
        objectness_loss = self.compute_anchor_losses(dense, assignment).sum() / sample_count

        anchors = batched_gather(dense.anchors, assignment.positive_indices)
        weights = dense.box2box_transform.weights
        gt_deltas = encode_boxes(anchors, assignment.matched_gt_boxes, weights)
        deltas = batched_gather(dense.deltas, assignment.positive_indices)
        losses = F.smooth_l1_loss(deltas, gt_deltas, beta=self.smooth_l1_beta, reduction="none")
        losses = losses * assignment.valid_mask[..., None]
        box_loss = losses.sum() / (self.box_normalizer * deltas.shape[0])
        return objectness_loss, self.box_weight * box_loss


@LOSS_REGISTRY.register()
class WeightedLogLoss(LogLoss):
    """The paper's loss: `LogLoss` with anchors weighted by their predicted probability p.

    Args:
        eta: a positive has the weight sigmoid(-eta * p), and a negative sigmoid(eta * p).
        kwargs: arguments of `LogLoss`.
    """

    @configurable
    def __init__(self, *, eta: float = DEFAULTS.ERPN.LOG_LOSS.ETA, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("MODEL.ERPN.LOG_LOSS.ETA", eta, 0)
        self.eta = eta

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {**super().from_config(cfg), "eta": cfg.MODEL.ERPN.LOG_LOSS.ETA}

    def compute_anchor_losses(self, dense: DensePrediction, assignment: Assignment) -> Tensor:
        slopes = torch.where(assignment.objectness_targets > 0, -self.eta, self.eta)
        weights = (slopes * dense.logits.sigmoid()).sigmoid()
        return weights * super().compute_anchor_losses(dense, assignment)
