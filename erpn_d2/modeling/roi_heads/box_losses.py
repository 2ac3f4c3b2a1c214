"""The second stage's losses on padded RoIs. Detectron2's implementation would synchronize."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ...layers import generalized_iou
from ...layers.boxes import encode_boxes
from .box_passes import decode_class_boxes
from .sampling import SampledROIs, log_sample_counts


def supports_padded_losses(predictor: Any) -> bool:
    """Return whether `compute_box_losses` implements the loss types of `predictor`."""
    uses_softmax = not getattr(predictor, "use_sigmoid_ce", False)
    return uses_softmax and predictor.box_reg_loss_type in ("smooth_l1", "giou")


def compute_box_losses(
    predictor: Any, logits: Tensor, deltas: Tensor, rois: SampledROIs
) -> tuple[dict[str, Tensor], Tensor]:
    """`FastRCNNOutputLayers.losses` in fixed shapes.

    Args:
        logits: (N, S, K + 1).
        deltas: (N, S, 4), or (N, S, K * 4) for class-specific regression.
    Returns:
        The losses, and the (5,) counts for `log_roi_statistics`.
    """
    if deltas.shape[2] > 4:
        gt_classes = rois.gt_classes.clamp(max=predictor.num_classes - 1)
        deltas = deltas.gather(2, 4 * gt_classes[..., None] + torch.arange(4, device=deltas.device))
    if predictor.box_reg_loss_type == "giou":
        boxes = decode_class_boxes(deltas, rois.boxes, predictor.box2box_transform)
        box_losses = 1 - generalized_iou(boxes, rois.gt_boxes[:, :, None])
    else:
        gt_deltas = encode_boxes(rois.boxes, rois.gt_boxes, predictor.box2box_transform.weights)
        beta = predictor.smooth_l1_beta
        box_losses = F.smooth_l1_loss(deltas, gt_deltas, beta=beta, reduction="none")
    class_losses = F.cross_entropy(
        logits.flatten(0, 1), rois.gt_classes.flatten(), reduction="none"
    )

    pred_classes = logits.argmax(dim=2)
    is_correct = pred_classes == rois.gt_classes
    valid_mask, foreground_mask = rois.valid_mask, rois.foreground_mask
    is_false_negative = foreground_mask & (pred_classes == predictor.num_classes)
    masks = valid_mask, foreground_mask, valid_mask & is_correct, foreground_mask & is_correct
    counts = torch.stack([*masks, is_false_negative]).sum(dim=(1, 2))
    weights = valid_mask / counts[0].clamp(min=1)
    losses = {
        "loss_cls": (class_losses * weights.flatten()).sum(),
        "loss_box_reg": (box_losses * (weights * foreground_mask)[..., None]).sum(),
    }
    for name, weight in predictor.loss_weight.items():
        if name in losses and weight != 1:  # saves a forward and a backward kernel launch
            losses[name] = losses[name] * weight
    return losses, counts


def log_roi_statistics(counts: list[float], image_count: int) -> None:
    """Store the scalars that `StandardROIHeads` stores, from the counts of `compute_box_losses`."""
    roi_count, fg_count, correct_count, fg_correct_count, false_negative_count = counts
    log_sample_counts(roi_count, fg_count, image_count)
    storage = get_event_storage()
    if roi_count:
        storage.put_scalar("fast_rcnn/cls_accuracy", correct_count / roi_count)
    if fg_count:
        storage.put_scalar("fast_rcnn/fg_cls_accuracy", fg_correct_count / fg_count)
        storage.put_scalar("fast_rcnn/false_negative", false_negative_count / fg_count)
