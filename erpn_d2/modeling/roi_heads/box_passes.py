"""Iterative box regression: at inference, the box branch runs again on the boxes it predicted.

The functions accept any leading dimensions: (R,) or (N, M).
"""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor

from ...layers.boxes import decode_boxes

type Predictions = tuple[Tensor, Tensor]  # (..., K + 1) logits, and (..., 4 or K * 4) deltas


def run_box_passes(
    predict: Callable[[Tensor], Predictions], boxes: Tensor, predictor: Any, pass_count: int
) -> tuple[Predictions, Tensor]:
    """Call `predict` on (..., 4) `boxes`, and then on the boxes that each call predicted.

    Args:
        predictor: the box predictor behind `predict`. If it has a `merge_logits` method, that
            combines the logits of the passes; otherwise their probabilities are averaged.
    Returns:
        The combined logits with the last deltas, and the boxes that those deltas apply to.
    """
    predictions = predict(boxes)
    if pass_count == 1:
        return predictions, boxes
    pass_logits = [predictions[0]]
    for _ in range(pass_count - 1):
        boxes = _decode_top_class_boxes(predictions, boxes, predictor.box2box_transform)
        predictions = predict(boxes)
        pass_logits.append(predictions[0])
    logits = torch.stack(pass_logits, dim=-2).float()
    return (_merge_logits(predictor, logits), predictions[1]), boxes


def decode_class_boxes(deltas: Tensor, boxes: Tensor, transform: Box2BoxTransform) -> Tensor:
    """Apply (..., 4 or K * 4) `deltas` to (..., 4) `boxes`. Returns (..., 1 or K, 4) boxes."""
    deltas = deltas.reshape(*deltas.shape[:-1], deltas.shape[-1] // 4, 4)
    return decode_boxes(deltas, boxes[..., None, :], transform.weights, transform.scale_clamp)


def _decode_top_class_boxes(
    predictions: Predictions, boxes: Tensor, transform: Box2BoxTransform
) -> Tensor:
    logits, deltas = predictions
    class_boxes = decode_class_boxes(deltas.float(), boxes, transform)
    top_classes = logits[..., : class_boxes.shape[-2]].argmax(dim=-1)
    indices = top_classes[..., None, None].expand(*top_classes.shape, 1, 4)
    return class_boxes.gather(-2, indices)[..., 0, :].nan_to_num()


def _merge_logits(predictor: Any, logits: Tensor) -> Tensor:
    """Combine (..., T, K + 1) logits."""
    if hasattr(predictor, "merge_logits"):
        return predictor.merge_logits(logits)
    if getattr(predictor, "use_sigmoid_ce", False):
        return logits.sigmoid().mean(dim=-2).logit()
    return logits.log_softmax(dim=-1).logsumexp(dim=-2)  # softmax gives the mean probabilities
