"""Refitting the dense head in closed form, by ridge regression on 3x3 feature patches.

K: sampled positions, Q: anchor shapes in a window, D: values in a patch.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor

from ..layers import iou
from ..layers.instance_norm import InstanceNorm
from ..modeling import ERPNHead
from ..modeling.proposal_generator.head import RELU_OFFSET

OUTPUTS_PER_ANCHOR = 5  # one logit and four deltas

_POSITIVE_IOU = 0.45  # above this IoU, an anchor regresses to its ground-truth box
_POSITIVE_FRACTION = 0.6  # of the sampling probability
# Ridge penalties, in units of the feature variance.
_BOX_PENALTY = 100.0  # absolute, so that the predictions of rare shapes stay near their anchors
_OBJECTNESS_PENALTY = 0.01  # per sample
_LOGIT_SLOPE, _LOGIT_INTERCEPT = 8.0, -4.0  # map a target in [0, 1] to a logit
_BIAS_FEATURE = 10.0  # a large constant feature, so that its weight is barely penalized


class PositionSamples(NamedTuple):
    patches: Tensor  # (K, D)
    anchors: Tensor  # (K, Q, 4)
    matched_gt_boxes: Tensor  # (K, Q, 4) the ground-truth box with the highest IoU
    matched_gt_indices: Tensor  # (K, Q) its index in the image


def sample_positions(
    feature_map: Tensor,
    stride: int,
    anchor_sizes_wh: Tensor,
    gt_boxes: Tensor,
    gt_weights: Tensor,
    count: int,
    generator: torch.Generator,
) -> PositionSamples:
    """Sample positions of one image, with replacement: a small box has few positions.

    Args:
        feature_map: (C, H, W), with the given `stride`.
        anchor_sizes_wh: (Q, 2). Every position gets an anchor of each size.
        gt_boxes: (G, 4) XYXY boxes.
        gt_weights: (G,) relative total probability of the positions near each box.
        count: the number of positions, K.
    """
    _, height, width = feature_map.shape
    positions = torch.arange(height * width, device=feature_map.device)
    rows, columns = positions // width, positions % width
    centers = (torch.stack([columns, rows], dim=1)[:, None] + 0.5) * stride
    anchors = torch.cat([centers - anchor_sizes_wh / 2, centers + anchor_sizes_wh / 2], dim=2)
    gt_boxes = F.pad(gt_boxes, (0, 0, 0, 1))  # an empty box, for images without ground truth
    matches = [iou(boxes[:, None], gt_boxes).max(dim=1) for boxes in anchors.unbind(dim=1)]
    is_positive = torch.stack([match.values for match in matches], dim=1) > _POSITIVE_IOU
    gt_indices = torch.stack([match.indices for match in matches], dim=1)

    positive_counts = gt_boxes.new_zeros(len(gt_boxes)).index_add(
        0, gt_indices.flatten(), is_positive.flatten().float()
    )
    anchor_weights = (
        is_positive * (F.pad(gt_weights, (0, 1)) / positive_counts.clamp(min=1))[gt_indices]
    )
    positive_probs = F.normalize(anchor_weights.sum(dim=1), p=1, dim=0)
    probs = _POSITIVE_FRACTION * positive_probs + (1 - _POSITIVE_FRACTION) / len(positions)
    sampled = torch.multinomial(probs, count, replacement=True, generator=generator)
    windows = F.pad(feature_map, (1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)  # (C, H, W, 3, 3)
    patches = windows[:, rows[sampled], columns[sampled]].transpose(0, 1).flatten(1)
    gt_indices = gt_indices[sampled]
    return PositionSamples(patches, anchors[sampled], gt_boxes[gt_indices], gt_indices)


def refit_head(head: ERPNHead, samples: list[PositionSamples], transform: Box2BoxTransform) -> None:
    """Regress each anchor shape's deltas, then its objectness on the IoU of the predicted boxes.

    Args:
        head: a per-cell head with one hidden layer, whose weights are overwritten.
        samples: the sampled positions of each image.
        transform: converts between boxes and deltas.
    """
    patches, anchors, gt_boxes, gt_indices = map(torch.cat, zip(*samples, strict=True))
    mean = patches.mean(dim=0)
    variance = patches.var(dim=0).mean().clamp(min=1e-6)
    x = F.pad(patches - mean, (0, 1), value=_BIAS_FEATURE)

    box_weights = torch.cat(  # (D + 1, Q * 4)
        [
            _regress_deltas(x, boxes, targets, transform, _BOX_PENALTY * variance)
            for boxes, targets in zip(anchors.unbind(dim=1), gt_boxes.unbind(dim=1), strict=True)
        ],
        dim=1,
    )
    pred_boxes = transform.apply_deltas((x @ box_weights).view(-1, 4), anchors.view(-1, 4))

    image_indices = torch.cat(
        [torch.full_like(sample.matched_gt_indices, index) for index, sample in enumerate(samples)]
    )
    gt_ids = gt_indices * len(samples) + image_indices
    targets = _compute_objectness_targets(iou(pred_boxes.view_as(anchors), gt_boxes), gt_ids)
    objectness_weights = _solve_ridge(
        x, _LOGIT_SLOPE * targets + _LOGIT_INTERCEPT, _OBJECTNESS_PENALTY * variance * len(x)
    )

    weights = torch.cat([objectness_weights, box_weights], dim=1)
    _load_linear_map(head, weights[:-1].T, _BIAS_FEATURE * weights[-1] - mean @ weights[:-1])


def _regress_deltas(
    x: Tensor, anchors: Tensor, gt_boxes: Tensor, transform: Box2BoxTransform, penalty: Tensor
) -> Tensor:
    """Return the (D + 1, 4) weights of one anchor shape, with its positives weighted by IoU."""
    ious = iou(anchors, gt_boxes)
    positives = (ious > _POSITIVE_IOU).nonzero().flatten()
    sqrt_weights = ious[positives, None].sqrt()
    deltas = transform.get_deltas(anchors[positives], gt_boxes[positives])
    return _solve_ridge(x[positives] * sqrt_weights, deltas * sqrt_weights, penalty)


def _compute_objectness_targets(ious: Tensor, gt_ids: Tensor) -> Tensor:
    """Map (K, Q) IoUs to [0, 1]. `gt_ids` identify the ground-truth boxes across all images."""
    quality = ((ious - 0.3) / 0.7).clamp(min=0).square()
    # As in training, the best prediction for each ground-truth box has the target 1.
    max_quality = quality.new_zeros(int(gt_ids.max()) + 1).scatter_reduce(
        0, gt_ids.flatten(), quality.flatten(), "amax"
    )
    return quality / max_quality[gt_ids].clamp(min=0.2)


def _solve_ridge(x: Tensor, y: Tensor, penalty: Tensor) -> Tensor:
    gram = x.T @ x
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(x.T @ y, torch.linalg.cholesky(gram))


def _load_linear_map(head: ERPNHead, weights: Tensor, biases: Tensor) -> None:
    """Make `head` compute a linear map of the patches, without changing its state_dict keys.

    The hidden layer computes the outputs plus `RELU_OFFSET`. The predictors select them and
    subtract the offset.
    """
    output_count = len(weights)
    head.conv.weight[:output_count] = weights.unflatten(1, (-1, 3, 3))
    head.conv.bias[:output_count] = biases + RELU_OFFSET
    if isinstance(norm := head.conv.norm, InstanceNorm):
        norm.reset_to_identity()
    elif norm is not None:  # a batch norm
        norm.reset_parameters()
        norm.running_var.sub_(norm.eps)
    selector = torch.eye(output_count, head.hidden_channels, device=weights.device)
    predictors = head.objectness_logits, head.anchor_deltas
    predictor_weights = selector.split([predictor.out_channels for predictor in predictors])
    for predictor, weight in zip(predictors, predictor_weights, strict=True):
        predictor.weight.copy_(weight[:, :, None, None])
        predictor.bias.fill_(-RELU_OFFSET)
    head.is_linear = True
