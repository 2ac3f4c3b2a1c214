"""Deconvolution modules, which bring the context of SSD's coarse levels to the finer ones."""

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from ..layers import build_conv
from ..ssd.modeling import SSDResNet, create_level_shapes

_CHANNELS = 128


class DeconvolutionModule(nn.Module):
    """Multiplies a level by the upsampled output of the next coarser one."""

    def __init__(self, fine_channels: int, coarse_channels: int, out_channels: int) -> None:
        super().__init__()
        self.deconvolution = nn.ConvTranspose2d(coarse_channels, out_channels, 2, stride=2)
        self.top_down = build_conv(out_channels, out_channels, 3, has_relu=False)
        self.lateral = nn.Sequential(
            build_conv(fine_channels, out_channels, 3),
            build_conv(out_channels, out_channels, 3, has_relu=False),
        )

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        height, width = fine.shape[2:]  # an odd size was rounded up by the strided convolution
        upsampled = self.deconvolution(coarse)[:, :, :height, :width]
        return F.relu(self.lateral(fine) * self.top_down(upsampled))


class PredictionModule(nn.Module):
    """A residual block of 1x1 convolutions, before a level's predictors."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.shortcut = build_conv(in_channels, out_channels, 1, has_relu=False)
        self.residual = nn.Sequential(
            build_conv(in_channels, out_channels // 2, 1),
            build_conv(out_channels // 2, out_channels // 2, 1),
            build_conv(out_channels // 2, out_channels, 1, has_relu=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.residual(x))


@BACKBONE_REGISTRY.register()
class DSSDResNet(SSDResNet):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__(cfg, input_shape)
        *fine_counts, top_count = (shape.channels for shape in self.shapes.values())
        decoded_counts = [*[_CHANNELS] * len(fine_counts), top_count]
        self.decoders = nn.ModuleList(
            DeconvolutionModule(fine_count, coarse_count, _CHANNELS)
            for fine_count, coarse_count in zip(fine_counts, decoded_counts[1:], strict=True)
        )
        self.predictors = nn.ModuleList(PredictionModule(c, _CHANNELS) for c in decoded_counts)
        self.shapes = create_level_shapes([_CHANNELS] * len(decoded_counts))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = list(super().forward(images).values())
        for index in reversed(range(len(self.decoders))):
            levels[index] = self.decoders[index](levels[index], levels[index + 1])
        outputs = zip(self.shapes, self.predictors, levels, strict=True)
        return {name: predict(x) for name, predict, x in outputs}
