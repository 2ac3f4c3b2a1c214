"""The deconvolutional feature pyramid network (DFPN)."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from ...checkpoint.migrations import restore_instance_norms
from ...config import DEFAULTS, to_kwargs
from ...layers.installation import install_winograd_convs
from ...utils.checks import check_int_range, check_range, get_choice
from .blocks import NORM_NAMES, MaxAveragePool, build_conv
from .laterals import LateralFactory, collect_wide_branches, select_lateral_class

_DEFAULTS = DEFAULTS.DFPN


@BACKBONE_REGISTRY.register()
class DFPN(Backbone):
    """Resamples bottom-up feature maps to one stride and concatenates them into one feature map."""

    @configurable
    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str] = tuple(_DEFAULTS.IN_FEATURES),
        level_channels: int = _DEFAULTS.LEVEL_CHANNELS,
        narrow: bool = _DEFAULTS.NARROW,
        wide_top: bool = _DEFAULTS.WIDE_TOP,
        lateral: LateralFactory | None = None,
        fuse_stride: int = _DEFAULTS.FUSE_STRIDE,
        out_stride: int = _DEFAULTS.OUT_STRIDE,
        out_channels: int = _DEFAULTS.OUT_CHANNELS,
        trunk_gradient: float = _DEFAULTS.TRUNK_GRADIENT,
        norm: str = _DEFAULTS.NORM,
    ) -> None:
        """
        Args:
            bottom_up: the backbone that computes the input feature maps.
            in_features: the names of the feature maps to fuse; empty for all of them.
            level_channels: the output channels of each lateral block.
            narrow, wide_top: select the default `lateral`: `DirectLateral` without `narrow`,
                `NarrowLateral` with it, and `WideLateral` with both.
            lateral: builds the lateral block of each input feature map, as
                `lateral(input_shape, level_channels, fuse_stride, norm)`.
            fuse_stride: the stride at which the feature maps are concatenated.
            out_stride: the output stride, reached from `fuse_stride` by pooling.
            out_channels: the output channels of the final 1x1 convolution; 0 omits it.
            trunk_gradient: the factor, in [0, 1], on the gradient that reaches `bottom_up`. The
                norms make the loss invariant to the scale of its outputs. So at the heads'
                learning rate, a backbone with frozen norms diverges from its pretrained weights.
            norm: "IN" (instance norm), "GN", "BN", "SyncBN", or "" for none.
        """
        super().__init__()
        _check_channels(level_channels, out_channels, norm)
        _check_strides(fuse_stride, out_stride)
        check_range("MODEL.DFPN.TRUNK_GRADIENT", trunk_gradient, 0, 1)
        self.bottom_up = bottom_up
        self.trunk_gradient = trunk_gradient
        self.fuse_stride = fuse_stride

        build_lateral = lateral or select_lateral_class(narrow, wide_top)
        input_shapes = bottom_up.output_shape()
        self.levels = nn.ModuleDict()
        for name in in_features or input_shapes:
            input_shape = get_choice("MODEL.DFPN.IN_FEATURES", name, input_shapes)
            self.levels[name] = build_lateral(input_shape, level_channels, fuse_stride, norm)
        self.wide = collect_wide_branches(self.levels)

        fused_channels = level_channels * len(self.levels)
        self.output = nn.Sequential()
        if out_stride > fuse_stride:
            self.output.append(MaxAveragePool(out_stride // fuse_stride))
        if out_channels:
            self.output.append(build_conv(fused_channels, out_channels, 1, norm))
        for container in self.levels, self.wide, self.output:
            install_winograd_convs(container)
        self.register_load_state_dict_pre_hook(restore_instance_norms)

        self._top_feature = max(self.levels, key=lambda name: input_shapes[name].stride)
        top = input_shapes[self._top_feature]
        self._out_features = ["dfpn", "top"]
        self._out_feature_channels = {"dfpn": out_channels or fused_channels, "top": top.channels}
        self._out_feature_strides = {"dfpn": out_stride, "top": top.stride}
        self.to(memory_format=torch.channels_last)
        if top.stride < max(shape.stride for shape in input_shapes.values()):
            self._freeze_unused_stages()

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> dict[str, Any]:
        kwargs = to_kwargs(cfg.MODEL.DFPN)
        builders = {name: build for name, build in BACKBONE_REGISTRY if build is not cls}
        build_bottom_up = get_choice("MODEL.DFPN.TRUNK", kwargs.pop("trunk"), builders)
        input_shape = input_shape or ShapeSpec(channels=len(cfg.MODEL.PIXEL_MEAN))
        return {"bottom_up": build_bottom_up(cfg, input_shape), **kwargs}

    @property
    def size_divisibility(self) -> int:
        return self.bottom_up.size_divisibility

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """
        Args:
            images: (N, C, H, W) normalized images.

        Returns:
            "dfpn": the fused feature map, of size ceil(H / out_stride) x ceil(W / out_stride).
            "top": the input feature map with the largest stride.
        """
        features = {
            name: _scale_gradient(feature_map, self.trunk_gradient)
            for name, feature_map in self.bottom_up(images).items()
        }
        # Coarse feature maps round their size up. Cropping them avoids padding the images.
        height, width = ((length - 1) // self.fuse_stride + 1 for length in images.shape[-2:])
        lateral_outputs = [
            _crop_feature_map(lateral(features[name]), height, width)
            for name, lateral in self.levels.items()
        ]
        fused = self.output(torch.cat(lateral_outputs, dim=1))
        return {"dfpn": fused, "top": features[self._top_feature]}

    @torch.enable_grad()
    def _freeze_unused_stages(self) -> None:
        """DistributedDataParallel raises an error if a trainable parameter gets no gradient."""
        bottom_up = self.bottom_up.eval()
        in_channels = next(p for p in bottom_up.parameters() if p.dim() == 4).shape[1]
        top = bottom_up(torch.zeros(1, in_channels, 64, 64))[self._top_feature]
        if top.requires_grad:
            top.sum().backward()
        for parameter in bottom_up.train().parameters():
            parameter.requires_grad_(parameter.grad is not None)
            parameter.grad = None


def _scale_gradient(x: Tensor, scale: float) -> Tensor:
    """Return the values of `x`, and multiply their gradient by `scale`."""
    return x.detach().lerp(x, scale) if x.requires_grad and scale != 1 else x


def _crop_feature_map(x: Tensor, height: int, width: int) -> Tensor:
    if torch.compiler.is_compiling() and not torch.is_grad_enabled():
        # A slice would compile one graph for the sizes that it crops, and one for the others.
        rows, columns = (torch.arange(length, device=x.device) for length in (height, width))
        return x.permute(0, 2, 3, 1)[:, rows[:, None], columns].permute(0, 3, 1, 2)
    return x[..., :height, :width]


def _check_channels(level_channels: int, out_channels: int, norm: str) -> None:
    get_choice("MODEL.DFPN.NORM", norm, NORM_NAMES)
    for key, channels, minimum in (
        ("MODEL.DFPN.LEVEL_CHANNELS", level_channels, 1),
        ("MODEL.DFPN.OUT_CHANNELS", out_channels, 0),
    ):
        check_int_range(key, channels, minimum)
        if norm == "GN" and channels % 32:
            raise ValueError(f"{key} must be divisible by 32 with NORM GN, got {channels}")


def _check_strides(fuse_stride: int, out_stride: int) -> None:
    for key, stride, minimum in (
        ("MODEL.DFPN.FUSE_STRIDE", fuse_stride, 1),
        ("MODEL.DFPN.OUT_STRIDE", out_stride, fuse_stride),
    ):
        check_int_range(key, stride, minimum, 64)
        if stride.bit_count() != 1:
            raise ValueError(f"{key} must be a power of two, got {stride}")
