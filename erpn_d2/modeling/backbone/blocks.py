"""The layers of the DFPN."""

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, get_norm
from torch import Tensor, nn

from ...layers.batch_norm import BatchNorm
from ...layers.instance_norm import InstanceNorm
from ...layers.windows import reduce_windows

NORM_NAMES = dict.fromkeys(["BN", "SyncBN", "IN", "GN", ""])


class MaxAveragePool(nn.Module):
    """The paper's synthesized pooling: the mean of max pooling and average pooling.

    Maps (N, C, H, W) to (N, C, ceil(H / factor), ceil(W / factor)).
    """

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not x.requires_grad:
            return self._pool_windows(x)
        maxima = F.max_pool2d(x, self.factor, ceil_mode=True)
        # There is no padding, but onnxruntime would count the last window's overhang as padding.
        means = F.avg_pool2d(x, self.factor, ceil_mode=True, count_include_pad=False)
        return (maxima + means) / 2

    def _pool_windows(self, x: Tensor) -> Tensor:
        geometry = self.factor, self.factor, (0, self.factor - 1)
        maxima = reduce_windows(torch.maximum, x, *geometry, -torch.inf)
        sums = reduce_windows(torch.add, x, *geometry, 0)
        counts = reduce_windows(torch.add, torch.ones_like(x[:1, :1]), *geometry, 0)
        return (maxima + sums / counts) / 2


def build_norm(name: str, channels: int) -> nn.Module | None:
    """Build a norm from one of `NORM_NAMES`."""
    return get_norm({"IN": InstanceNorm, "BN": BatchNorm}.get(name, name), channels)


def build_conv(in_channels: int, out_channels: int, kernel_size: int, norm: str) -> nn.Module:
    """Build a size-preserving convolution with a norm and a ReLU."""
    conv = Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        padding=kernel_size // 2,
        bias=not norm,
        norm=build_norm(norm, out_channels),
        activation=nn.ReLU(inplace=True),
    )
    nn.init.kaiming_uniform_(conv.weight, a=1)
    return conv


def build_deconv(in_channels: int, out_channels: int, factor: int) -> nn.Module:
    """Build a transposed convolution that upsamples by `factor`."""
    deconv = nn.ConvTranspose2d(in_channels, out_channels, factor, stride=factor, bias=False)
    # Equal taps initialize it as nearest-neighbor upsampling, without checkerboard artifacts.
    projection = nn.init.orthogonal_(torch.empty(in_channels, out_channels))
    with torch.no_grad():
        deconv.weight.copy_(projection[:, :, None, None])
    return deconv
