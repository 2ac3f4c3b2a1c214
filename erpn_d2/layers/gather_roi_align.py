"""ROIAlign as one weighted gather, which on a CPU is many times faster than torchvision's loop.

K: RoIs, B: bins along an axis, T: taps per bin along an axis (two per sampling point).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def run_forward(
    features: Tensor, rois: Tensor, output_size: list[int], sampling_ratio: int
) -> Tensor:
    """Implement `roi_align._run_forward`."""
    indices, weights = _compute_bin_taps(rois, features.shape, output_size, sampling_ratio)
    pixels = features.flatten(0, 2).float()
    pooled = F.embedding_bag(indices, pixels, per_sample_weights=weights, mode="sum")
    return pooled.view(len(rois), *output_size, features.shape[3]).to(features.dtype)


def run_backward(
    grad_output: Tensor, rois: Tensor, input_shape: list[int], sampling_ratio: int
) -> Tensor:
    """Implement `roi_align._run_backward`. Each pixel sums over its bins in a fixed order."""
    indices, weights = _compute_bin_taps(rois, input_shape, grad_output.shape[1:3], sampling_ratio)
    sorted_indices, order = indices.flatten().sort(stable=True)
    all_indices = torch.arange(torch.Size(input_shape[:3]).numel(), device=rois.device)
    grad_input = F.embedding_bag(
        order // indices.shape[1],
        grad_output.flatten(0, 2).float().contiguous(),
        torch.searchsorted(sorted_indices, all_indices),
        per_sample_weights=weights.flatten()[order],
        mode="sum",
    )
    return grad_input.view(input_shape)


def _compute_bin_taps(
    rois: Tensor, input_shape: Sequence[int], output_size: Sequence[int], sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return indices into the N * H * W pixels and their weights, each (K * B * B, T * T)."""
    _, height, width, _ = input_shape
    batch_indices, left, top, roi_widths, roi_heights = rois.unbind(dim=1)
    rows, row_weights = _compute_axis_taps(top, roi_heights, output_size[0], sampling_ratio, height)
    columns, column_weights = _compute_axis_taps(
        left, roi_widths, output_size[1], sampling_ratio, width
    )
    rows = (rows + batch_indices[:, None, None].long() * height) * width
    indices = rows[:, :, None, :, None] + columns[:, None, :, None, :]  # (K, B, B, T, T)
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    taps_per_bin = 4 * sampling_ratio**2
    return indices.reshape(-1, taps_per_bin), weights.reshape(-1, taps_per_bin)


def _compute_axis_taps(
    roi_starts: Tensor, roi_lengths: Tensor, bin_count: int, sampling_ratio: int, input_length: int
) -> tuple[Tensor, Tensor]:
    """Return pixel indices and bilinear weights along one axis, each (K, B, T)."""
    sample_count = bin_count * sampling_ratio
    offsets = (torch.arange(sample_count, device=roi_starts.device) + 0.5) / sample_count
    positions = roi_starts[:, None] + offsets * roi_lengths[:, None]
    # As in torchvision, a sample more than one pixel outside the feature map is zero.
    sample_weights = ((positions >= -1) & (positions <= input_length)) / sampling_ratio
    positions = positions.nan_to_num().clamp(0, input_length - 1)
    low = positions.long()
    fraction = positions - low
    indices = torch.stack([low, (low + 1).clamp(max=input_length - 1)], dim=-1)
    weights = torch.stack([(1 - fraction) * sample_weights, fraction * sample_weights], dim=-1)
    shape = (len(roi_starts), bin_count, 2 * sampling_ratio)
    return indices.view(shape), weights.view(shape)
