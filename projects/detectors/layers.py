"""Layers and builders that several detectors share. R: RoIs, C: channels."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import Backbone, build_box_head
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes
from torch import Tensor, nn

type InputShapes = dict[str, ShapeSpec]

_GROUP_COUNT = 8


class ShapedBackbone(Backbone):
    """A backbone whose constructor sets `shapes`."""

    shapes: InputShapes

    def output_shape(self) -> InputShapes:
        return self.shapes


class MaxPooler(ROIPooler):
    """RoI max pooling from one feature map to (R, C, size, size), in float32."""

    def __init__(self, size: int, shape: ShapeSpec) -> None:
        super().__init__(size, [1 / shape.stride], 0, "ROIPool")

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return super().forward([x.float() for x in features], boxes)


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, has_relu: bool = True
) -> Conv2d:
    """Build a convolution with group norm: a batch of 2 has too few values on a 2x2 map."""
    return Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        padding=kernel_size // 2,
        bias=False,
        norm=nn.GroupNorm(_GROUP_COUNT, out_channels),
        activation=nn.ReLU() if has_relu else None,
    )


def build_box_branch(cfg: CfgNode, pooler: nn.Module, pooled_shape: ShapeSpec) -> dict[str, Any]:
    """Return the box arguments of `StandardROIHeads`, with the config's head after `pooler`."""
    head = build_box_head(cfg, pooled_shape)
    return {
        "box_in_features": cfg.MODEL.ROI_HEADS.IN_FEATURES,
        "box_pooler": pooler,
        "box_head": head,
        "box_predictor": FastRCNNOutputLayers(cfg, head.output_shape),
    }


def get_single_input_shape(cfg: CfgNode, input_shapes: InputShapes) -> ShapeSpec:
    if len(names := cfg.MODEL.ROI_HEADS.IN_FEATURES) != 1:
        raise ValueError(
            f"{cfg.MODEL.ROI_HEADS.NAME} needs one MODEL.ROI_HEADS.IN_FEATURES, got {names}."
        )
    return input_shapes[names[0]]
