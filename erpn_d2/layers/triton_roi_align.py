"""ROIAlign on channels-last feature maps as one Triton kernel, with coalesced memory access."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHANNEL_BLOCK_SIZE = 128


@triton.jit
def _compute_tap(
    start: tl.tensor, step: tl.tensor, tap: tl.tensor, size: tl.int32
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pixel index and bilinear weight along one axis. Each sample has two taps."""
    position = start + (tap // 2 + 0.5) * step
    is_inside = (position >= -1) & (position <= size)  # false for NaN too
    position = tl.minimum(tl.maximum(tl.where(is_inside, position, 0.0), 0.0), size - 1.0)
    low = position.to(tl.int32)
    weight = tl.where(tap % 2 == 1, position - low, 1 - (position - low))
    return tl.minimum(low + tap % 2, size - 1), tl.where(is_inside, weight, 0.0)


@triton.jit(do_not_specialize=["height", "width"])
def roi_align_kernel(
    features: tl.tensor,
    rois: tl.tensor,
    pooled: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    SAMPLING_RATIO: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program for each bin and block of channels. `BACKWARD` adds `pooled` to `features`."""
    bin_index = tl.program_id(0).to(tl.int64)
    roi = rois + 5 * (bin_index // (ROW_COUNT * COLUMN_COUNT))
    bin_width, bin_height = tl.load(roi + 3) / COLUMN_COUNT, tl.load(roi + 4) / ROW_COUNT
    left = tl.load(roi + 1) + bin_width * (bin_index % COLUMN_COUNT)
    top = tl.load(roi + 2) + bin_height * (bin_index // COLUMN_COUNT % ROW_COUNT)
    channels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = channels < CHANNELS
    features += tl.load(roi).to(tl.int64) * height * width * CHANNELS + channels
    pooled += bin_index * CHANNELS + channels
    if BACKWARD:
        values = tl.load(pooled, mask).to(tl.float32)
    else:
        values = tl.zeros([BLOCK_SIZE], tl.float32)
    for row_tap in range(2 * SAMPLING_RATIO):
        row, row_weight = _compute_tap(top, bin_height / SAMPLING_RATIO, row_tap, height)
        for column_tap in tl.static_range(2 * SAMPLING_RATIO):
            column, column_weight = _compute_tap(
                left, bin_width / SAMPLING_RATIO, column_tap, width
            )
            pixel = features + (row * width + column).to(tl.int64) * CHANNELS
            weight = row_weight * column_weight / (SAMPLING_RATIO * SAMPLING_RATIO)
            if BACKWARD:
                tl.atomic_add(pixel, weight * values, mask, sem="relaxed")
            else:
                values += weight * tl.load(pixel, mask).to(tl.float32)
    if not BACKWARD:
        tl.store(pooled, values, mask)


def run_forward(
    features: Tensor, rois: Tensor, output_size: list[int], sampling_ratio: int
) -> Tensor:
    """Implement `roi_align._run_forward`."""
    pooled = features.new_empty(len(rois), *output_size, features.shape[3])
    _launch_kernel(features.contiguous(), rois, pooled, sampling_ratio, backward=False)
    return pooled


def run_backward(
    grad_output: Tensor, rois: Tensor, input_shape: list[int], sampling_ratio: int
) -> Tensor:
    """Implement `roi_align._run_backward`."""
    grad_input = grad_output.new_zeros(input_shape, dtype=torch.float32)
    _launch_kernel(grad_input, rois, grad_output.contiguous(), sampling_ratio, backward=True)
    return grad_input


def _launch_kernel(
    features: Tensor, rois: Tensor, pooled: Tensor, sampling_ratio: int, backward: bool
) -> None:
    _, height, width, channels = features.shape
    grid = pooled.shape[:3].numel(), triton.cdiv(channels, CHANNEL_BLOCK_SIZE)
    if pooled.numel():
        with torch.cuda.device_of(features):
            roi_align_kernel[grid](
                features,
                rois.contiguous(),
                pooled,
                height,
                width,
                CHANNELS=channels,
                ROW_COUNT=pooled.shape[1],
                COLUMN_COUNT=pooled.shape[2],
                SAMPLING_RATIO=sampling_ratio,
                BACKWARD=backward,
                BLOCK_SIZE=CHANNEL_BLOCK_SIZE,
                num_warps=1,
            )
