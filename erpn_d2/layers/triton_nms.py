"""Greedy NMS as one Triton kernel, with one program for each batch_index and no synchronization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 1024


@triton.jit
def _load_boxes(boxes: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, ...]:
    corners = boxes + 4 * indices
    return tl.load(corners), tl.load(corners + 1), tl.load(corners + 2), tl.load(corners + 3)


@triton.jit
def _is_suppressed(tile: tl.tuple, box: tl.tuple, threshold: tl.float32) -> tl.tensor:
    x0, y0, x1, y1 = tile
    left, top, right, bottom = box
    width = tl.maximum(tl.minimum(x1, right) - tl.maximum(x0, left), 0.0)
    height = tl.maximum(tl.minimum(y1, bottom) - tl.maximum(y0, top), 0.0)
    intersection = width * height
    union = (x1 - x0) * (y1 - y0) + (right - left) * (bottom - top) - intersection
    # IEEE division, as in torchvision, gives the same result for an IoU at the threshold.
    return tl.div_rn(intersection, tl.maximum(union, 1e-30)) > threshold


@triton.jit(do_not_specialize=["box_count", "limit"])
def nms_kernel(
    boxes: tl.tensor,
    valid_mask: tl.tensor,
    kept: tl.tensor,
    threshold: tl.float32,
    box_count: tl.int32,
    limit: tl.int32,
    TILE_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(0).to(tl.int64)
    boxes += batch_index * box_count * 4
    valid_mask += batch_index * box_count
    kept += batch_index * limit
    kept_count = 0
    start = 0
    while (start < box_count) & (kept_count < limit):
        indices = start + tl.arange(0, TILE_SIZE)
        tile = _load_boxes(boxes, tl.minimum(indices, box_count - 1))
        active = tl.load(valid_mask + indices, indices < box_count, 0) != 0
        tl.debug_barrier()  # one thread stored the indices that all threads now load
        slot = 0
        while slot < kept_count:  # Triton's interpreter rejects a tensor in `range`
            active &= ~_is_suppressed(tile, _load_boxes(boxes, tl.load(kept + slot)), threshold)
            slot += 1
        next_index = tl.min(tl.where(active, indices, box_count))
        while (next_index < box_count) & (kept_count < limit):
            tl.store(kept + kept_count, next_index)
            kept_count += 1
            active &= (indices > next_index) & ~_is_suppressed(
                tile, _load_boxes(boxes, next_index), threshold
            )
            next_index = tl.min(tl.where(active, indices, box_count))
        start += TILE_SIZE


def run_nms_kernel(boxes: Tensor, valid_mask: Tensor, threshold: float, limit: int) -> Tensor:
    """Implement `nms.nms` for float32 `boxes`."""
    image_count, box_count = valid_mask.shape
    kept = torch.full((image_count, limit), box_count, device=boxes.device)
    if valid_mask.numel() and limit:
        with torch.cuda.device_of(boxes):
            nms_kernel[(image_count,)](
                boxes.contiguous(),
                valid_mask.contiguous(),
                kept,
                threshold,
                box_count,
                limit,
                TILE_SIZE=TILE_SIZE,
                num_warps=8,
                enable_fp_fusion=False,
            )
    return kept
