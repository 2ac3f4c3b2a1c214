"""The VGG-16 backbone."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn
from torchvision.models import vgg

from ...layers.installation import install_winograd_convs
from .base import DEFAULT_FREEZE_AT, ImageNetBackbone, check_freeze_at

# Both use indices into `VGG16Trunk.features`.
_OUT_FEATURES_BY_INDEX = {9: "conv2", 15: "conv3", 22: "conv4", 29: "conv5"}
_STAGE_START_INDICES = (0, 5, 10, 17, 24, 30)


@BACKBONE_REGISTRY.register()
class VGG16Trunk(ImageNetBackbone):
    """VGG-16's convolutions. Outputs conv2 after its pooling, and conv3 to conv5 before theirs."""

    @configurable
    def __init__(self, *, freeze_at: int = DEFAULT_FREEZE_AT) -> None:
        """
        Args:
            freeze_at: the number of stages to freeze, from 0 to 5.
        """
        super().__init__()
        check_freeze_at(freeze_at)
        self.features = vgg.make_layers(vgg.cfgs["D"][:-1])
        for index, layer in enumerate(self.features):
            if isinstance(layer, nn.MaxPool2d):
                layer.ceil_mode = True  # as in Caffe; the output is never empty
            elif isinstance(layer, nn.Conv2d):
                conv = Conv2d(layer.in_channels, layer.out_channels, 3, padding=1)
                nn.init.kaiming_normal_(conv.weight)
                self.features[index] = conv
        self.features[: _STAGE_START_INDICES[freeze_at]].requires_grad_(False)
        self._out_features = list(_OUT_FEATURES_BY_INDEX.values())
        self._out_feature_channels = {"conv2": 128, "conv3": 256, "conv4": 512, "conv5": 512}
        self._out_feature_strides = {"conv2": 4, "conv3": 4, "conv4": 8, "conv5": 16}
        install_winograd_convs(self)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> dict[str, Any]:
        return {"freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT}

    def extract_features(self, images: Tensor) -> dict[str, Tensor]:
        x, outputs = images.contiguous(memory_format=torch.channels_last), {}
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in _OUT_FEATURES_BY_INDEX:
                outputs[_OUT_FEATURES_BY_INDEX[index]] = x
        return outputs
