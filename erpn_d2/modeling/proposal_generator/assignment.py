"""Assigners, which match anchors to ground-truth boxes.

An assigner is called with a `DensePrediction` and (N, G, 4) ground-truth boxes, padded with empty
boxes, and returns an `Assignment`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.utils.registry import Registry
from torch import Tensor

from ...config import DEFAULTS, to_kwargs
from ...layers import iou
from ...layers.padding import batched_gather, split_chunks
from ...utils.checks import check_int_range, check_range
from ..sampling import ANCHOR_STREAM, draw_uniform, get_max_positives, subsample_labels
from .structures import Assignment, DensePrediction

ASSIGNER_REGISTRY = Registry("ERPN_ASSIGNER")

_IOU_CHUNK_SIZE = 2**22  # anchor and box pairs; bounds memory


@ASSIGNER_REGISTRY.register()
class QualityAssigner:
    """Assigns each ground-truth box the anchors with the highest match quality.

    Match quality is the anchor's IoU times the predicted box's IoU. The objectness target is the
    predicted box's IoU, divided by the maximum for that ground-truth box, and squared. Every box
    thus has a target of 1, so that small boxes stay in a short proposal list.

    Args:
        candidates: anchors with the highest IoU that are considered per ground-truth box.
        positives: how many of these become positives.
    """

    @configurable
    def __init__(
        self,
        *,
        candidates: int = DEFAULTS.ERPN.QUALITY_ASSIGNER.CANDIDATES,
        positives: int = DEFAULTS.ERPN.QUALITY_ASSIGNER.POSITIVES,
    ) -> None:
        check_int_range("MODEL.ERPN.QUALITY_ASSIGNER.CANDIDATES", candidates)
        check_int_range("MODEL.ERPN.QUALITY_ASSIGNER.POSITIVES", positives, 1, candidates)
        self.candidate_count = candidates
        self.positive_count = positives

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return to_kwargs(cfg.MODEL.ERPN.QUALITY_ASSIGNER)

    @torch.no_grad()
    def __call__(self, dense: DensePrediction, gt_boxes: Tensor) -> Assignment:
        # The window holds all candidates even if they have one shape, which every second row and
        # column has.
        window_size = 2 * math.ceil(self.candidate_count**0.5)
        nearby_indices = dense.find_nearby_anchors(gt_boxes, window_size)
        gt_column = gt_boxes[:, :, None]  # (N, G, 1, 4)
        anchor_ious = iou(batched_gather(dense.anchors, nearby_indices), gt_column)
        anchor_ious = anchor_ious * batched_gather(dense.valid_mask, nearby_indices)
        candidate_count = min(self.candidate_count, nearby_indices.shape[2])
        anchor_ious, top_indices = anchor_ious.topk(candidate_count, dim=2)
        anchor_indices = nearby_indices.gather(2, top_indices)  # (N, G, candidate_count)
        box_ious = iou(dense.decode_boxes(anchor_indices), gt_column).clamp(min=1e-3)

        positive_count = min(self.positive_count, candidate_count)
        match_quality, top_indices = (anchor_ious * box_ious).topk(positive_count, dim=2)
        anchor_indices = anchor_indices.gather(2, top_indices)
        box_ious = box_ious.gather(2, top_indices)
        valid_mask = (match_quality > 0) & _is_best_match(dense, anchor_indices, match_quality)
        box_ious = box_ious * valid_mask
        targets = (box_ious / box_ious.amax(dim=2, keepdim=True).clamp(min=1e-3)).square()

        positive_indices = anchor_indices.flatten(1)
        return Assignment(
            objectness_targets=_scatter_max(dense, positive_indices, targets.flatten(1)),
            loss_mask=dense.valid_mask,
            positive_indices=positive_indices,
            matched_gt_boxes=gt_boxes.repeat_interleave(positive_count, dim=1),
            valid_mask=valid_mask.flatten(1),
        )


def _scatter_max(dense: DensePrediction, anchor_indices: Tensor, values: Tensor) -> Tensor:
    """Return the (N, R) maximum per anchor of non-negative (N, P) `values`."""
    return torch.zeros_like(dense.logits).scatter_reduce(1, anchor_indices, values, "amax")


def _is_best_match(dense: DensePrediction, anchor_indices: Tensor, match_quality: Tensor) -> Tensor:
    """An anchor that matches several ground-truth boxes keeps the match of highest quality."""
    max_quality = _scatter_max(dense, anchor_indices.flatten(1), match_quality.flatten(1))
    return match_quality >= batched_gather(max_quality, anchor_indices)


@ASSIGNER_REGISTRY.register()
class SampledAssigner:
    """RPN's assignment, which the paper uses: IoU thresholds, then random sampling.

    Args:
        iou_thresholds: anchors below the first are negative; from the second on, positive.
        batch_size_per_image, positive_fraction: as in Detectron2's `RPN`.
        seed: seed of the sampling.
    """

    @configurable
    def __init__(
        self,
        *,
        iou_thresholds: Sequence[float],
        batch_size_per_image: int,
        positive_fraction: float,
        seed: int = 0,
    ) -> None:
        if len(iou_thresholds) != 2:
            raise ValueError(f"MODEL.RPN.IOU_THRESHOLDS must be two values, got {iou_thresholds}")
        self.negative_iou, self.positive_iou = iou_thresholds
        check_range("MODEL.RPN.IOU_THRESHOLDS[0]", self.negative_iou, 0, 1, above=True)
        check_range("MODEL.RPN.IOU_THRESHOLDS[1]", self.positive_iou, self.negative_iou, 1)
        check_int_range("MODEL.RPN.BATCH_SIZE_PER_IMAGE", batch_size_per_image)
        check_range("MODEL.RPN.POSITIVE_FRACTION", positive_fraction, 0, 1, above=True)
        self.batch_size_per_image = batch_size_per_image
        self.positive_fraction = positive_fraction
        self.seed = seed

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "iou_thresholds": cfg.MODEL.RPN.IOU_THRESHOLDS,
            "batch_size_per_image": cfg.MODEL.RPN.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": cfg.MODEL.RPN.POSITIVE_FRACTION,
            "seed": cfg.SEED,
        }

    @torch.no_grad()
    def __call__(self, dense: DensePrediction, gt_boxes: Tensor) -> Assignment:
        max_ious, matched_gt_indices, is_best_anchor = _match_anchors(dense, gt_boxes)
        positive_mask = (max_ious >= self.positive_iou) | is_best_anchor
        negative_mask = (max_ious < self.negative_iou) & dense.valid_mask & ~positive_mask

        keys = draw_uniform(dense.get_random_key(), self.seed, ANCHOR_STREAM, *max_ious.shape)
        sample_count, fraction = self.batch_size_per_image, self.positive_fraction
        sampled_indices, is_sampled = subsample_labels(
            positive_mask, negative_mask, sample_count, fraction, keys
        )
        loss_mask = torch.zeros_like(positive_mask).scatter(1, sampled_indices, is_sampled)
        positive_mask &= loss_mask
        positive_indices = sampled_indices[:, : get_max_positives(sample_count, fraction)]
        matched_gt_indices = batched_gather(matched_gt_indices, positive_indices)
        return Assignment(
            objectness_targets=positive_mask.float(),
            loss_mask=loss_mask,
            positive_indices=positive_indices,
            matched_gt_boxes=batched_gather(gt_boxes, matched_gt_indices),
            valid_mask=batched_gather(positive_mask, positive_indices),
        )


def _match_anchors(dense: DensePrediction, gt_boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Match each anchor to the ground-truth box with the highest IoU.

    Detectron2's `Matcher` would assign all anchors to a box that overlaps no valid anchor.

    Returns:
        (N, R) each: that IoU, which is 0 for invalid anchors; that box's index; and whether the
        anchor has the highest IoU of all anchors with some box.
    """
    max_ious = torch.zeros_like(dense.logits)
    matched_gt_indices = torch.zeros_like(max_ious, dtype=torch.long)
    is_best_anchor = torch.zeros_like(dense.valid_mask)
    chunk_offset = 0
    for chunk in split_chunks(gt_boxes, max(1, _IOU_CHUNK_SIZE // dense.logits.numel()), dim=1):
        ious = iou(chunk[:, :, None], dense.anchors[:, None]) * dense.valid_mask[:, None]
        values, indices = ious.max(dim=1)
        indices = indices + chunk_offset
        matched_gt_indices = torch.where(values > max_ious, indices, matched_gt_indices)
        max_ious = torch.maximum(max_ious, values)
        is_best_anchor |= ((ious == ious.amax(dim=2, keepdim=True)) & (ious > 0)).any(1)
        chunk_offset += ious.shape[1]
    return max_ious, matched_gt_indices, is_best_anchor
