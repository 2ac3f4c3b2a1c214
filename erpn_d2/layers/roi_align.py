"""ROIAlign on channels-last feature maps, as a custom operator with CPU and CUDA kernels.

K: RoIs, C: channels.
"""

from types import ModuleType
from typing import Any

import torch
import torchvision
from torch import Tensor

from . import gather_roi_align
from .kernel_check import cache_kernel_check, generate_test_boxes


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool = True,
) -> Tensor:
    """Compute `torchvision.ops.roi_align` in float32.

    Falls back to torchvision in a trace, and if `sampling_ratio` is 0: the custom kernels need
    the same number of sampling points in every bin.

    Args:
        features: (N, C, H, W) feature map.
        rois: (K, 5) batch indices and XYXY boxes.
        output_size, spatial_scale, sampling_ratio, aligned: as in torchvision.

    Returns:
        (K, C, *output_size) pooled features, with the dtype of `features`.
    """
    if sampling_ratio <= 0 or torch.jit.is_tracing():
        pooled = torchvision.ops.roi_align(
            features.float(), rois.float(), output_size, spatial_scale, sampling_ratio, aligned
        )
        return pooled.to(features.dtype)
    rois = _convert_rois(rois.float(), spatial_scale, aligned)
    pooled = _run_forward(features.permute(0, 2, 3, 1), rois, list(output_size), sampling_ratio)
    return pooled.permute(0, 3, 1, 2)


def _convert_rois(rois: Tensor, spatial_scale: float, aligned: bool) -> Tensor:
    """Return (K, 5) batch index, left, top, width and height, in feature map pixels."""
    batch_indices, top_left, bottom_right = rois.split([1, 2, 2], dim=1)
    starts, sizes = top_left * spatial_scale, (bottom_right - top_left) * spatial_scale
    columns = [starts - 0.5, sizes] if aligned else [starts, sizes.clamp(min=1)]
    return torch.cat([batch_indices, *columns], dim=1)


@torch.library.custom_op("erpn::roi_align", mutates_args=())
def _run_forward(
    features: Tensor, rois: Tensor, output_size: list[int], sampling_ratio: int
) -> Tensor:
    """Pool (N, H, W, C) `features` to (K, *output_size, C). `rois` come from `_convert_rois`."""
    return _select_kernels(features.device).run_forward(features, rois, output_size, sampling_ratio)


@torch.library.custom_op("erpn::roi_align_backward", mutates_args=())
def _run_backward(
    grad_output: Tensor, rois: Tensor, input_shape: list[int], sampling_ratio: int
) -> Tensor:
    """Return the float32 (N, H, W, C) gradient of the features of `_run_forward`."""
    return _select_kernels(grad_output.device).run_backward(
        grad_output, rois, input_shape, sampling_ratio
    )


@_run_forward.register_fake
def _(features: Tensor, rois: Tensor, output_size: list[int], sampling_ratio: int) -> Tensor:
    return features.new_empty(rois.shape[0], *output_size, features.shape[3])


@_run_backward.register_fake
def _(grad_output: Tensor, rois: Tensor, input_shape: list[int], sampling_ratio: int) -> Tensor:
    return grad_output.new_empty(input_shape, dtype=torch.float32)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, rois, _, ctx.sampling_ratio = inputs
    ctx.input_shape = list(features.shape)
    ctx.save_for_backward(rois)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (rois,) = ctx.saved_tensors
    grad_input = _run_backward(grad_output, rois, ctx.input_shape, ctx.sampling_ratio)
    return grad_input.to(grad_output.dtype), None, None, None


_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def _select_kernels(device: torch.device) -> ModuleType:
    # The Triton kernel accumulates gradients with atomic adds, which is nondeterministic.
    allows_triton = device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    if allows_triton and supports_triton_roi_align(device):
        from . import triton_roi_align

        return triton_roi_align
    return gather_roi_align


def check_roi_align_kernel(device: torch.device) -> None:
    """Compare the output with torchvision, and the gradient with `gather_roi_align`."""
    from . import triton_roi_align

    boxes = generate_test_boxes(2, 4, image_size=60).to(device) - 10
    rois = torch.cat([torch.arange(8, device=device)[:, None] // 4, boxes.flatten(0, 1)], dim=1)
    features = torch.arange(2 * 9 * 11 * 16.0, device=device).sin().view(2, 9, 11, 16)
    expected = torchvision.ops.roi_align(features.permute(0, 3, 1, 2), rois, (2, 3), 0.25, 2, True)
    rois = _convert_rois(rois, 0.25, aligned=True)
    pooled = triton_roi_align.run_forward(features, rois, [2, 3], 2)
    torch.testing.assert_close(pooled.permute(0, 3, 1, 2), expected, atol=1e-4, rtol=0)
    arguments = pooled, rois, list(features.shape), 2
    grad_input = triton_roi_align.run_backward(*arguments)
    expected_grad = gather_roi_align.run_backward(*arguments)
    torch.testing.assert_close(grad_input, expected_grad, atol=1e-4, rtol=0)


supports_triton_roi_align = cache_kernel_check("ROIAlign", check_roi_align_kernel)
