"""Spatial pyramid pooling of each RoI. R: RoIs, C: channels."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..layers import InputShapes, MaxPooler, build_box_branch, get_single_input_shape

GRID_SIZES = (1, 2, 3, 6)


class PyramidPooler(nn.ModuleList):
    """Max-pools each RoI on each of `GRID_SIZES`, to (R, C, 50, 1)."""

    def __init__(self, shape: ShapeSpec) -> None:
        super().__init__(MaxPooler(size, shape) for size in GRID_SIZES)
        bin_count = sum(size**2 for size in GRID_SIZES)
        self.output_shape = ShapeSpec(channels=shape.channels, height=bin_count, width=1)

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return torch.cat([pool(features, boxes).flatten(2) for pool in self], dim=2)[..., None]


@ROI_HEADS_REGISTRY.register()
class SPPROIHeads(StandardROIHeads):
    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shapes: InputShapes) -> dict[str, Any]:
        pooler = PyramidPooler(get_single_input_shape(cfg, input_shapes))
        return build_box_branch(cfg, pooler, pooler.output_shape)
