"""The hyper feature: a shallow, a middle and a deep feature map, concatenated at one stride."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from erpn_d2.modeling import ResNetTrunk

from ..layers import ShapedBackbone

_LEVELS = ("res2", "res3", "res5")
_LEVEL_CHANNELS = 42
_LRN_SIZE = 5  # channels


@BACKBONE_REGISTRY.register()
class HyperFeatures(ShapedBackbone):
    """Outputs "hyper", at the stride of res3."""

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__()
        self.bottom_up = ResNetTrunk(cfg, input_shape)
        shallow, middle, deep = (self.bottom_up.output_shape()[name] for name in _LEVELS)
        factor = deep.stride // middle.stride
        self.resamplers = nn.ModuleList(
            [
                nn.MaxPool2d(middle.stride // shallow.stride),
                nn.Identity(),
                nn.ConvTranspose2d(deep.channels, middle.channels, factor, factor),
            ]
        )
        self.compressors = nn.ModuleList(
            Conv2d(channels, _LEVEL_CHANNELS, 3, padding=1, activation=nn.ReLU())
            for channels in (shallow.channels, middle.channels, middle.channels)
        )
        channels = len(_LEVELS) * _LEVEL_CHANNELS
        self.shapes = {"hyper": ShapeSpec(channels=channels, stride=middle.stride)}

    @property
    def size_divisibility(self) -> int:
        return self.bottom_up.output_shape()[_LEVELS[-1]].stride

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(images)
        levels = [
            F.local_response_norm(compress(resample(features[name])).float(), _LRN_SIZE)
            for name, resample, compress in zip(
                _LEVELS, self.resamplers, self.compressors, strict=True
            )
        ]
        return {"hyper": torch.cat(levels, dim=1)}
