"""IoU and regression deltas of (..., 4) XYXY boxes. Leading dimensions broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

_EPSILON = 1e-9  # avoids division by zero for empty boxes
_MATCH_CHUNK_SIZE = 2**22  # box pairs


def box_area(boxes: Tensor) -> Tensor:
    """Return the (...) areas of (..., 4) `boxes`."""
    x0, y0, x1, y1 = boxes.unbind(dim=boxes.dim() - 1)
    return (x1 - x0) * (y1 - y0)


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights of (..., 4) `boxes`."""
    top_left, bottom_right = _split_pairs(boxes)
    return bottom_right - top_left


def clip_boxes(boxes: Tensor, image_sizes_wh: Tensor) -> Tensor:
    """Clip (N, M, 4) `boxes` to their images, given as (N, 2) widths and heights."""
    return boxes.clamp(min=0).minimum(image_sizes_wh.repeat(1, 2)[:, None])


def compute_intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (...) intersection and union areas of aligned boxes. The union is positive."""
    ax0, ay0, ax1, ay1 = _unbind_coordinates(a)
    bx0, by0, bx1, by1 = _unbind_coordinates(b)
    width = ax1.clamp(bx0, bx1) - ax0.clamp(bx0, bx1)
    height = ay1.clamp(by0, by1) - ay0.clamp(by0, by1)
    intersection = width * height
    areas = ((ax1 - ax0) * (ay1 - ay0)).addcmul(bx1 - bx0, by1 - by0)
    return intersection, (areas - intersection).clamp(min=_EPSILON)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the (...) IoUs of aligned boxes. `iou(a[:, None], b)` is the pairwise matrix."""
    intersection, union = compute_intersection_and_union(a, b)
    return intersection / union


def match_boxes(boxes: Tensor, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Match (N, M, 4) `boxes` to (N, G, 4) `gt_boxes`, in memory that is linear in M and G.

    Returns:
        (N, M) each: the highest IoU, and the index of its ground-truth box.
    """
    # A compiled reduction does not store the matrix, and must not specialize on its size.
    if torch.compiler.is_compiling() or boxes.shape[1] <= (
        chunk_size := max(1, _MATCH_CHUNK_SIZE // gt_boxes.shape[:2].numel())
    ):
        return iou(boxes[:, :, None], gt_boxes[:, None]).max(dim=2)
    ious, indices = zip(
        *(match_boxes(x, gt_boxes) for x in boxes.split(chunk_size, 1)), strict=True
    )
    return torch.cat(ious, dim=1), torch.cat(indices, dim=1)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the (...) generalized IoUs of aligned boxes."""
    # Processing x and y together dispatches fewer operations in the backward pass.
    (a_min, a_max), (b_min, b_max) = _split_pairs(a), _split_pairs(b)
    a_sizes, b_sizes = a_max - a_min, b_max - b_min
    intersection_wh = a_max.clamp(max=b_max) - a_min.clamp(min=b_min)
    sizes = torch.broadcast_tensors(
        intersection_wh.relu(), a_sizes + b_sizes - intersection_wh, a_sizes, b_sizes
    )
    widths, heights = torch.stack(sizes).unbind(dim=-1)
    intersection, enclosing_area, a_area, b_area = (widths * heights).unbind()
    union = a_area + b_area - intersection + _EPSILON
    return intersection / union + union / (enclosing_area + _EPSILON) - 1


def decode_boxes(
    deltas: Tensor, boxes: Tensor, weights: Sequence[float], scale_clamp: float
) -> Tensor:
    """Apply deltas as `Box2BoxTransform.apply_deltas` does, with a third of its operations.

    Args:
        deltas: (..., 4) regression deltas (dx, dy, dw, dh).
        boxes: (..., 4) source boxes.
        weights, scale_clamp: as in `Box2BoxTransform`.

    Returns:
        (..., 4) predicted boxes.
    """
    centers, sizes = _get_centers_and_sizes(boxes)
    shifts, log_scales = _split_pairs(deltas)
    centers = centers + _scale_pairs(shifts, 1 / weights[0], 1 / weights[1]) * sizes
    log_scales = _scale_pairs(log_scales, 1 / weights[2], 1 / weights[3]).clamp(max=scale_clamp)
    half_sizes = log_scales.exp() * (0.5 * sizes)
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def encode_boxes(boxes: Tensor, targets: Tensor, weights: Sequence[float]) -> Tensor:
    """Invert `decode_boxes`. Unlike `Box2BoxTransform.get_deltas`, this does not synchronize.

    Args:
        boxes, targets: (..., 4) source and target boxes.
        weights: as in `Box2BoxTransform`.

    Returns:
        (..., 4) deltas. They are finite for empty boxes too, so that a loss can mask them.
    """
    centers, sizes = _get_centers_and_sizes(boxes)
    target_centers, target_sizes = _get_centers_and_sizes(targets)
    sizes = sizes.clamp(min=_EPSILON)
    shifts = _scale_pairs((target_centers - centers) / sizes, *weights[:2])
    log_scales = _scale_pairs((target_sizes.clamp(min=_EPSILON) / sizes).log(), *weights[2:])
    return torch.cat([shifts, log_scales], dim=-1)


def get_recall_thresholds(device: torch.device) -> Tensor:
    """Return the (10,) IoU thresholds over which COCO averages recall."""
    return torch.arange(50, 100, 5, device=device) / 100


def _split_pairs(boxes: Tensor) -> Sequence[Tensor]:
    return boxes.split([2, 2], dim=boxes.dim() - 1)


def _get_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    top_left, bottom_right = _split_pairs(boxes)
    sizes = bottom_right - top_left
    return top_left.add(sizes, alpha=0.5), sizes


def _scale_pairs(pairs: Tensor, x_factor: float, y_factor: float) -> Tensor:
    """A tensor of the two factors would be a host-to-device copy at each call."""
    if x_factor == y_factor:
        return pairs * x_factor
    return torch.stack([pairs[..., 0] * x_factor, pairs[..., 1] * y_factor], dim=-1)


def _unbind_coordinates(boxes: Tensor) -> Sequence[Tensor]:
    if boxes.is_cpu and not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        # Contiguous coordinates vectorize the broadcast.
        return torch.ops.aten.unbind_copy(boxes, -1)
    return boxes.unbind(dim=boxes.dim() - 1)
