"""A densely connected backbone for SSD, which is trained from scratch."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from ..layers import ShapedBackbone, build_conv
from ..ssd.modeling import create_level_shapes

_STEM_CHANNELS = 32
_BOTTLENECK_CHANNELS = 48
_GROWTH_RATE = 24
_BLOCK_DEPTH = 4
_HALF_CHANNELS = 96  # of a prediction level
_EXTRA_LEVEL_COUNT = 4


def _build_bn_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> Conv2d:
    options = {"bias": False, "norm": nn.BatchNorm2d(out_channels), "activation": nn.ReLU()}
    return Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, **options)


def _build_pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)


class DenseBlock(nn.Module):
    """Each layer reads the input and all earlier outputs. A 1x1 transition ends the block."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.out_channels = in_channels + _BLOCK_DEPTH * _GROWTH_RATE
        self.layers = nn.ModuleList(
            nn.Sequential(
                _build_bn_conv(channels, _BOTTLENECK_CHANNELS, 1),
                _build_bn_conv(_BOTTLENECK_CHANNELS, _GROWTH_RATE, 3),
            )
            for channels in range(in_channels, self.out_channels, _GROWTH_RATE)
        )
        self.transition = _build_bn_conv(self.out_channels, self.out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], dim=1)
        return self.transition(x)


class DensePredictionLevel(nn.Module):
    """Concatenates the channels that `learned` outputs with as many pooled from the finer level."""

    def __init__(self, in_channels: int, learned: nn.Module) -> None:
        super().__init__()
        self.learned = learned
        self.reused = nn.Sequential(_build_pool(), build_conv(in_channels, _HALF_CHANNELS, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.learned(x), self.reused(x)], dim=1)


@BACKBONE_REGISTRY.register()
class DSODNet(ShapedBackbone):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__()
        blocks = [DenseBlock(2 * _STEM_CHANNELS)]
        for _ in range(3):
            blocks.append(DenseBlock(blocks[-1].out_channels))
        first_level = nn.Sequential(
            _build_bn_conv(input_shape.channels, _STEM_CHANNELS, 3, stride=2),
            _build_bn_conv(_STEM_CHANNELS, _STEM_CHANNELS, 3),
            _build_bn_conv(_STEM_CHANNELS, 2 * _STEM_CHANNELS, 3),
            _build_pool(),
            blocks[0],
            _build_pool(),
            blocks[1],
        )
        # No pooling follows the last two blocks, which adds depth at a fixed resolution.
        deep_path = nn.Sequential(
            _build_pool(), *blocks[2:], build_conv(blocks[3].out_channels, _HALF_CHANNELS, 1)
        )
        self.levels = nn.ModuleList(
            [first_level, DensePredictionLevel(blocks[1].out_channels, deep_path)]
        )
        for _ in range(_EXTRA_LEVEL_COUNT):
            learned = nn.Sequential(
                build_conv(2 * _HALF_CHANNELS, _HALF_CHANNELS, 1),
                build_conv(_HALF_CHANNELS, _HALF_CHANNELS, 3, stride=2),
            )
            self.levels.append(DensePredictionLevel(2 * _HALF_CHANNELS, learned))
        dense_counts = [2 * _HALF_CHANNELS] * (1 + _EXTRA_LEVEL_COUNT)
        self.shapes = create_level_shapes([blocks[1].out_channels, *dense_counts])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x, outputs = images.contiguous(memory_format=torch.channels_last), {}
        for name, level in zip(self.shapes, self.levels, strict=True):
            outputs[name] = x = level(x)
        return outputs
