"""3x3 convolution with stride 1 and padding 1, using up to four times fewer multiplications.

In the Winograd domain it is one matrix product per component, which is a grouped 1x1 convolution.

C: input channels, K: output channels, T: tiles, G: components per tile.
"""

from typing import Any

import torch
from torch import Tensor

from .packing import ConvGeometry, PackedWeightCache
from .tiling import build_filter_transform, iter_strips


def _convert_to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _select_tile_size(weight: Tensor) -> int:
    """Tile size 4 quadruples the weight, which makes the widest layers memory-bound."""
    return 2 if weight.shape[0] * weight.shape[1] >= 512**2 else 4


def _count_components(tile_size: int) -> int:
    return (tile_size + 2) ** 2


class WinogradFilters:
    """A constant (K, C, 3, 3) weight in the Winograd domain. Calls are not differentiable."""

    def __init__(self, weight: Tensor) -> None:
        self.tile_size = tile_size = _select_tile_size(weight)
        self.out_channels, in_channels = weight.shape[:2]
        component_count = _count_components(tile_size)
        shape = torch.Size([component_count * self.out_channels, in_channels, 1, 1])

        def transform_weight() -> Tensor:
            taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
            return (build_filter_transform(tile_size) @ taps).view(shape)

        geometry = ConvGeometry(groups=component_count)
        self.weight_cache = PackedWeightCache(transform_weight, shape, geometry)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the channels-last (N, K, H, W) convolution of (N, C, H, W) `x`."""
        image_count, in_channels, height, width = x.shape
        shape = image_count, self.out_channels, height, width
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        bias = x.new_zeros(()) if bias is None else bias
        grouped_channels = _count_components(self.tile_size) * in_channels
        for image, output in zip(_convert_to_nhwc(x), y.permute(0, 2, 3, 1), strict=True):
            for strip, input_rows, output_rows in iter_strips(self.tile_size, height, width):
                tiles = strip.input_transform(image[input_rows])  # (T * G, C)
                tiles = tiles.view(1, 1, -1, grouped_channels).permute(0, 3, 1, 2)
                products = _convert_to_nhwc(self.weight_cache.apply_conv(tiles))
                pixels = strip.output_transform(products.view(-1, self.out_channels))
                torch.add(pixels, bias, out=output[output_rows].view_as(pixels))
        return y


@torch.library.custom_op("erpn::winograd_weight_gradient", mutates_args=())
def _compute_weight_gradient(x: Tensor, grad_output: Tensor, tile_size: int) -> Tensor:
    (in_channels, height, width), out_channels = x.shape[1:], grad_output.shape[1]
    component_count = _count_components(tile_size)
    grad_filters = x.new_zeros(component_count, out_channels, in_channels)
    for image, image_grad in zip(_convert_to_nhwc(x), _convert_to_nhwc(grad_output), strict=True):
        for strip, input_rows, output_rows in iter_strips(tile_size, height, width):
            tiles = strip.input_transform(image[input_rows]).view(-1, component_count, in_channels)
            grad_tiles = strip.grad_output_transform(image_grad[output_rows])
            grad_tiles = grad_tiles.view(-1, component_count, out_channels)
            grad_filters.baddbmm_(grad_tiles.permute(1, 2, 0), tiles.transpose(0, 1))
    grad_taps = build_filter_transform(tile_size).T @ grad_filters.flatten(1)
    return grad_taps.view(3, 3, out_channels, in_channels).permute(2, 3, 0, 1)


@torch.library.custom_op("erpn::winograd_conv2d", mutates_args=())
def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.conv2d(x, weight, bias, padding=1)` for a 3x3 `weight`, in float32 on a CPU."""
    return WinogradFilters(weight)(x, bias)


def _save_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


@torch.amp.autocast("cpu", enabled=False)
def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if torch.is_grad_enabled():  # create_graph=True: the backward pass must be differentiable
        conv_args = [len(weight)], [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(
            grad_output, x, weight, *conv_args, ctx.needs_input_grad
        )
    grad_input = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_input = winograd_conv2d(grad_output, weight.transpose(0, 1).flip(2, 3), None)
    if ctx.needs_input_grad[1]:
        grad_weight = _compute_weight_gradient(x, grad_output, _select_tile_size(weight))
    if ctx.needs_input_grad[2]:
        grad_bias = grad_output.sum(dim=(0, 2, 3))
    return grad_input, grad_weight, grad_bias


winograd_conv2d.register_autograd(_compute_gradients, setup_context=_save_context)
