"""A convolution layer that uses Winograd's algorithm where it is faster."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor

from .packing import supports_onednn
from .winograd import winograd_conv2d

# The kernel loops over a batch, so it is up to four times slower on the small maps of RoIs.
_MIN_BATCHED_IMAGE_POSITIONS = 320


def should_use_winograd(conv: Any, x: Tensor, min_channels: int, min_positions: int) -> bool:
    """Return whether Winograd's algorithm supports `conv(x)` and is faster.

    Below `min_channels` input or output channels, or `min_positions` (N * H * W), the transforms
    cost more than they save.
    """
    geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups
    return (
        supports_onednn(x)
        and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
        and min(conv.in_channels, conv.out_channels) >= min_channels
        and x.dim() == 4
        and x.numel() >= min_positions * conv.in_channels
        and (len(x) == 1 or x.shape[2] * x.shape[3] >= _MIN_BATCHED_IMAGE_POSITIONS)
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")  # measured only on x86
    )


class WinogradConv2d(Conv2d):
    """Detectron2's `Conv2d`, with the same state_dict and the same outputs up to rounding."""

    def apply_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if should_use_winograd(self, x, min_channels=128, min_positions=1500):
            return winograd_conv2d(x, weight, bias)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def apply_norm_and_activation(self, x: Tensor) -> Tensor:
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_norm_and_activation(self.apply_conv(x, self.weight, self.bias))
