"""Detectron2's FPN on the plugin's pretrained backbones, for the Faster R-CNN baselines."""

import functools
from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool

from ...utils.checks import get_choice
from .feature_cache import FeatureMaps

_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


@BACKBONE_REGISTRY.register()
def build_pretrained_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build an FPN on `MODEL.DFPN.TRUNK`. A level that it lacks is resampled from another."""
    name = cfg.MODEL.DFPN.TRUNK
    bottom_up = get_choice("MODEL.DFPN.TRUNK", name, dict(BACKBONE_REGISTRY))(cfg, input_shape)
    shapes = bottom_up.output_shape()
    if len({shape.stride for shape in shapes.values()}) == 1:  # a ViT's blocks, the last first
        sources = [*reversed(shapes), *[next(iter(shapes))] * len(_STRIDES)]
    else:
        sources = [
            min(reversed(shapes), key=lambda name: abs(shapes[name].stride - stride))
            for stride in _STRIDES.values()
        ]
    level_sources = dict(zip(_STRIDES, sources, strict=False))
    level_shapes = {
        level: ShapeSpec(channels=shapes[source].channels, stride=_STRIDES[level])
        for level, source in level_sources.items()
    }
    fpn = FPN(
        _ShapeProvider(level_shapes),
        list(_STRIDES),
        cfg.MODEL.FPN.OUT_CHANNELS,
        cfg.MODEL.FPN.NORM,
        LastLevelMaxPool(),
        cfg.MODEL.FPN.FUSE_TYPE,
    )
    # A wrapper module would change the state_dict keys under which the weights load.
    fpn.bottom_up = bottom_up
    bottom_up.register_forward_hook(functools.partial(_resample_levels, level_sources))
    return fpn


class _ShapeProvider(Backbone):
    """Gives `FPN`'s constructor the shapes of the resampled levels."""

    def __init__(self, shapes: dict[str, ShapeSpec]) -> None:
        super().__init__()
        self._shapes = shapes

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self._shapes

    def forward(self) -> None:
        raise NotImplementedError


def _resample_levels(
    level_sources: dict[str, str], bottom_up: Backbone, inputs: Any, features: FeatureMaps
) -> FeatureMaps:
    levels = {}
    for level, source in level_sources.items():
        x, size = features[source], [n // _STRIDES[level] for n in inputs[0].shape[2:]]
        levels[level] = x if list(x.shape[2:]) == size else F.interpolate(x, size, mode="bilinear")
    return levels
