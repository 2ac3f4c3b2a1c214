"""A pretrained ViT with the small trainable layers that a detector needs beside it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from ...config import DEFAULTS, to_kwargs
from ...layers.batch_norm import BatchNorm
from ...utils.checks import check_int_range
from .feature_cache import FeatureMaps
from .timm_backbone import TimmTrunk
from .vision_transformer import ViTFeatures, find_content_mask

_DETAIL_CHANNELS = (16, 32, 64)  # each layer halves the size
_BOTTLENECK_RATIO = 4


@BACKBONE_REGISTRY.register()
class ViTAdapter(TimmTrunk):
    """A ViT's tokens identify an object's class and parts, but neither its extent nor its edges.

    Outputs:
        "last_block": the ViT's own features, for classification.
        "context": three of its blocks, merged and passed through dilated convolutions.
        "detail": three strided convolutions on the image, at stride 8.

    Args:
        channels: the width of "context".
        dilations: one residual block is built for each.
        kwargs: arguments of `TimmTrunk`.
    """

    @configurable
    def __init__(
        self,
        *,
        channels: int = DEFAULTS.VIT_ADAPTER.CHANNELS,
        dilations: Sequence[int] = DEFAULTS.VIT_ADAPTER.DILATIONS,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.body, ViTFeatures):
            raise ValueError(
                f"ViTAdapter needs a ViT as MODEL.TIMM.NAME, got {self.pretrained_name}"
            )
        check_int_range("MODEL.VIT_ADAPTER.CHANNELS", channels, _BOTTLENECK_RATIO)
        for dilation in dilations:
            check_int_range("MODEL.VIT_ADAPTER.DILATIONS", dilation)
        vit_channels = list(self._out_feature_channels.values())
        self._block_names = self._out_features
        self.merge = _build_conv(sum(vit_channels), channels, 1)
        self.context = nn.ModuleList(_DilatedBlock(channels, dilation) for dilation in dilations)
        widths = 3, *_DETAIL_CHANNELS
        self.detail = nn.Sequential(
            *(_build_conv(a, b, 3, stride=2) for a, b in itertools.pairwise(widths))
        )
        shapes = {
            "last_block": (vit_channels[0], self.body.stride),
            "context": (channels, self.body.stride),
            "detail": (widths[-1], 2 ** len(_DETAIL_CHANNELS)),
        }
        self._out_features = list(shapes)
        self._out_feature_channels = {name: shape[0] for name, shape in shapes.items()}
        self._out_feature_strides = {name: shape[1] for name, shape in shapes.items()}
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | to_kwargs(cfg.MODEL.VIT_ADAPTER)

    def forward(self, images: Tensor) -> FeatureMaps:
        block_features = super().forward(images)
        feature_maps = [block_features[name] for name in self._block_names]
        content_mask = find_content_mask(images, self.body.stride)
        context = self.merge(torch.cat(feature_maps, dim=1))
        for block in self.context:
            context = block(context, content_mask)
        return {
            "last_block": feature_maps[0],
            "context": context,
            "detail": self.detail(images.contiguous(memory_format=torch.channels_last)),
        }


class _DilatedBlock(nn.Module):
    """A residual bottleneck that starts as the identity."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        hidden_channels = channels // _BOTTLENECK_RATIO
        self.reduce = _build_conv(channels, hidden_channels, 1)
        self.dilated = _build_conv(hidden_channels, hidden_channels, 3, dilation=dilation)
        self.expand = _build_conv(hidden_channels, channels, 1)
        self.expand.activation = None
        nn.init.zeros_(self.expand.norm.weight)

    def forward(self, x: Tensor, content_mask: Tensor) -> Tensor:
        # The mask makes the batch's padding equal to the convolution's.
        return x + self.expand(self.dilated(self.reduce(x) * content_mask))


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
) -> Conv2d:
    return Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=kernel_size // 2 * dilation,
        dilation=dilation,
        bias=False,
        norm=BatchNorm(out_channels),
        activation=nn.ReLU(inplace=True),
    )
