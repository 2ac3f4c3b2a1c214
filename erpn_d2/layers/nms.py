"""Batched non-maximum suppression (NMS) with a fixed output size and early termination."""

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from .kernel_check import cache_kernel_check, generate_test_boxes

_MIN_BLOCK_SIZE = 256


def nms(boxes: Tensor, valid_mask: Tensor, threshold: float, limit: int) -> Tensor:
    """Run greedy NMS on each image, until `limit` boxes are kept.

    Args:
        boxes: (N, M, 4) XYXY boxes, sorted by descending score.
        valid_mask: (N, M) bool; the other boxes are ignored.
        threshold: a box is suppressed if its IoU with a kept box is greater than this.
        limit: the maximum number of boxes to keep per image.

    Returns:
        (N, limit) ascending indices of the kept boxes, padded with M.
    """
    # A trace records standard operators, so that it runs without this package.
    run_nms = _run_torchvision if torch.jit.is_tracing() else _nms_op
    return run_nms(boxes.float(), valid_mask, threshold, limit)


@torch.library.custom_op("erpn::nms", mutates_args=())
def _nms_op(boxes: Tensor, valid_mask: Tensor, threshold: float, limit: int) -> Tensor:
    if boxes.is_cuda and supports_triton_nms(boxes.device):
        from .triton_nms import run_nms_kernel

        return run_nms_kernel(boxes, valid_mask, threshold, limit)
    return _run_torchvision(boxes, valid_mask, threshold, limit)


@_nms_op.register_fake
def _(boxes: Tensor, valid_mask: Tensor, threshold: float, limit: int) -> Tensor:
    return boxes.new_empty(boxes.shape[0], limit, dtype=torch.long)


def check_nms_kernel(device: torch.device) -> None:
    """Compare with torchvision on ties, empty boxes, several tiles and an image without boxes."""
    from .triton_nms import TILE_SIZE, run_nms_kernel

    boxes = generate_test_boxes(3, TILE_SIZE + 200, image_size=40).to(device)
    valid_mask = boxes[..., 0] > 2
    valid_mask[2] = False
    for threshold, limit in (0.25, 500), (0.5, 100):
        expected = _run_torchvision(boxes, valid_mask, threshold, limit)
        if not torch.equal(run_nms_kernel(boxes, valid_mask, threshold, limit), expected):
            raise ValueError(f"the kept indices differ from torchvision's at {threshold=}")


supports_triton_nms = cache_kernel_check("NMS", check_nms_kernel)


def _run_torchvision(boxes: Tensor, valid_mask: Tensor, threshold: float, limit: int) -> Tensor:
    box_count, is_tracing = valid_mask.shape[1], torch.jit.is_tracing()
    rows = []
    for image_boxes, image_mask in zip(boxes, valid_mask, strict=True):
        indices = image_mask.nonzero()[:, 0]
        if boxes.is_cpu and not is_tracing:
            kept = _filter_indices_in_blocks(image_boxes, indices, threshold, limit)
        elif torch.onnx.is_in_onnx_export():
            valid_boxes, scores = image_boxes[indices], _make_descending_scores(indices)
            kept = indices[_OnnxNMS.apply(valid_boxes, scores, threshold, int(limit))]
        else:
            kept = _filter_indices(image_boxes, indices, threshold)
        rows.append((F.pad(kept - box_count, (0, limit)) + box_count)[:limit])
    return torch.stack(rows)


def _make_descending_scores(indices: Tensor) -> Tensor:
    return 1 / (1 + indices.float())


def _filter_indices(boxes: Tensor, indices: Tensor, threshold: float) -> Tensor:
    """Return the `indices` that NMS on `boxes[indices]` keeps."""
    return indices[torchvision.ops.nms(boxes[indices], _make_descending_scores(indices), threshold)]


def _filter_indices_in_blocks(
    boxes: Tensor, indices: Tensor, threshold: float, limit: int
) -> Tensor:
    # Only kept boxes with higher scores suppress a box, so later blocks cannot change `kept`.
    kept = indices[:0]
    for block in indices.split(max(_MIN_BLOCK_SIZE, 2 * limit)):
        kept = _filter_indices(boxes, torch.cat([kept, block]), threshold)
        if len(kept) >= limit:
            break
    return kept


class _OnnxNMS(torch.autograd.Function):
    """Sets ONNX's `max_output_boxes_per_class`, which torchvision's export leaves unbounded."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> Tensor:
        return torchvision.ops.nms(boxes, scores, threshold)[:limit]

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, threshold: float, limit: int) -> Any:
        def add_constant(value: Any) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Unsqueeze", boxes, add_constant([0]))
        scores = graph.op("Unsqueeze", scores, add_constant([0, 1]))
        selected = graph.op(  # (K, 3): image, class and box index
            "NonMaxSuppression", boxes, scores, add_constant([limit]), add_constant([threshold])
        )
        return graph.op("Gather", selected, add_constant(2), axis_i=1)
