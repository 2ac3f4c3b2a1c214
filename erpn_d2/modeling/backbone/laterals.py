"""Lateral blocks, which bring one bottom-up feature map to the DFPN's common stride and width."""

from collections.abc import Callable

from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from .blocks import MaxAveragePool, build_conv, build_deconv

# Called as `(input_shape, out_channels, out_stride, norm)`. For an H x W image, the module returns
# (N, out_channels, H_out, W_out) with at least ceil(H / out_stride) x ceil(W / out_stride) pixels.
type LateralFactory = Callable[[ShapeSpec, int, int, str], nn.Module]


class DirectLateral(nn.Sequential):
    """The paper's block: pooling or deconvolution to `out_stride`, then a 3x3 convolution."""

    def __init__(
        self, input_shape: ShapeSpec, out_channels: int, out_stride: int, norm: str
    ) -> None:
        super().__init__()
        if input_shape.stride < out_stride:
            self.append(MaxAveragePool(out_stride // input_shape.stride))
        channels = self._append_projection(input_shape.channels, out_channels, norm)
        if input_shape.stride > out_stride:
            self.append(build_deconv(channels, out_channels, input_shape.stride // out_stride))
            channels = out_channels
        self.append(build_conv(channels, out_channels, 3, norm))

    def _append_projection(self, in_channels: int, out_channels: int, norm: str) -> int:
        """Append the layers between pooling and deconvolution, and return their output width."""
        return in_channels


class NarrowLateral(DirectLateral):
    """Reduces the channels with a 1x1 convolution, after pooling and before deconvolution."""

    def _append_projection(self, in_channels: int, out_channels: int, norm: str) -> int:
        self.append(build_conv(in_channels, out_channels, 1, norm))
        return out_channels


class WideLateral(NarrowLateral):
    """Keeps k times the channels of a feature map that is upsampled by k, in a parallel branch.

    A coarse feature map has few positions, so the additional channels are cheap.

    Attributes:
        wide_branch: the parallel branch, or None without upsampling. It is not a submodule: `DFPN`
            registers it, because checkpoints and optimizer states list it after all laterals.
    """

    wide_branch: nn.Module | None = None

    def __init__(
        self, input_shape: ShapeSpec, out_channels: int, out_stride: int, norm: str
    ) -> None:
        super().__init__(input_shape, out_channels, out_stride, norm)
        if (factor := input_shape.stride // out_stride) > 1:
            extra_channels = out_channels * (factor - 1)
            vars(self)["wide_branch"] = nn.Sequential(
                build_conv(input_shape.channels, extra_channels, 1, norm),
                build_deconv(extra_channels, out_channels, factor),
            )

    def forward(self, x: Tensor) -> Tensor:
        if self.wide_branch is None:
            return super().forward(x)
        projection, deconv, output_conv = self
        return output_conv(deconv(projection(x)) + self.wide_branch(x))


def select_lateral_class(narrow: bool, wide_top: bool) -> LateralFactory:
    """Return the class that `MODEL.DFPN.NARROW` and `MODEL.DFPN.WIDE_TOP` select."""
    if not narrow:
        return DirectLateral
    return WideLateral if wide_top else NarrowLateral


def collect_wide_branches(laterals: nn.ModuleDict) -> nn.ModuleDict:
    """Return the `wide_branch` of each lateral that has one, under the lateral's key."""
    return nn.ModuleDict(
        {
            name: lateral.wide_branch
            for name, lateral in laterals.items()
            if isinstance(lateral, WideLateral) and lateral.wide_branch is not None
        }
    )
