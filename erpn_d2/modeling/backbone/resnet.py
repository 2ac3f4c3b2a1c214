"""The ResNet backbone."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from detectron2.modeling.backbone.resnet import BasicStem, ResNet
from torch import Tensor

from ...layers.installation import install_resnet_layers
from .base import DEFAULT_FREEZE_AT, ImageNetBackbone, check_freeze_at
from .imagenet import convert_resnet_key


@BACKBONE_REGISTRY.register()
class ResNetTrunk(ImageNetBackbone, ResNet):
    """Detectron2's ResNet in torchvision's layout (stride in the 3x3). Outputs res2 to res5."""

    @configurable
    def __init__(
        self, *, depth: int = 18, freeze_at: int = DEFAULT_FREEZE_AT, norm: str = "FrozenBN"
    ) -> None:
        """
        Args:
            depth: 18, 34, 50, 101 or 152.
            freeze_at: the number of stages to freeze, from 0 to 5. The stem is the first.
            norm: a name that `detectron2.layers.get_norm` accepts.
        """
        if depth not in (18, 34, 50, 101, 152):
            raise ValueError(f"MODEL.RESNETS.DEPTH must be 18, 34, 50, 101 or 152, got {depth!r}")
        check_freeze_at(freeze_at)
        super().__init__(
            BasicStem(norm=norm),
            ResNet.make_default_stages(depth, norm=norm),
            out_features=["res2", "res3", "res4", "res5"],
            freeze_at=freeze_at,
        )
        install_resnet_layers(self)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> dict[str, Any]:
        return {
            "depth": cfg.MODEL.RESNETS.DEPTH,
            "norm": cfg.MODEL.RESNETS.NORM,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
        }

    def extract_features(self, images: Tensor) -> dict[str, Tensor]:
        return ResNet.forward(self, images.contiguous(memory_format=torch.channels_last))

    def convert_classifier_weights(
        self, weights: dict[str, Tensor], source: str
    ) -> dict[str, Tensor]:
        return {convert_resnet_key(key): tensor for key, tensor in weights.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A Caffe ResNet has the same shapes, but different strides and input normalization. Its
        # norms have trained weights and no running means.
        weight = state_dict.get(f"{prefix}stem.conv1.norm.weight")
        mean = state_dict.get(f"{prefix}stem.conv1.norm.running_mean")
        if (
            isinstance(self.stem.conv1.norm, FrozenBatchNorm2d)
            and (weight is not None and (weight != 1).any())
            and (mean is None or not mean.any())
        ):
            raise ValueError(
                "The checkpoint's ResNet has Caffe's layout, as in Detectron2's model zoo, but "
                "ResNetTrunk has torchvision's. Use the config compositions/erpn_R_50_caffe.yaml."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
