"""Position-sensitive score maps: no layer runs for each RoI. R: RoIs, K: classes."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes
from torch import Tensor, nn
from torchvision.ops import ps_roi_align

from ..layers import InputShapes, get_single_input_shape

_HIDDEN_CHANNELS = 256
_SAMPLING_RATIO = 2


def average_score_maps(score_maps: Tensor, boxes: list[Boxes], size: int, stride: int) -> Tensor:
    """Pool each of a box's size x size bins from its own map, and average the bins.

    Args:
        score_maps: (N, D * size * size, H, W).
    Returns:
        (R, D).
    """
    rois = convert_boxes_to_pooler_format(boxes)
    return ps_roi_align(score_maps.float(), rois, size, 1 / stride, _SAMPLING_RATIO).mean((2, 3))


class PositionSensitivePooler(nn.Module):
    """Outputs each RoI's K + 1 logits and its 4 class-agnostic deltas, concatenated."""

    def __init__(self, shape: ShapeSpec, class_count: int, size: int) -> None:
        super().__init__()
        self.size, self.stride = size, shape.stride
        self.hidden = Conv2d(shape.channels, _HIDDEN_CHANNELS, 1, activation=nn.ReLU())
        self.cls_score = Conv2d(_HIDDEN_CHANNELS, (class_count + 1) * size**2, 1)
        self.bbox_pred = Conv2d(_HIDDEN_CHANNELS, 4 * size**2, 1)

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        hidden = self.hidden(features[0])
        score_maps = torch.cat([self.cls_score(hidden), self.bbox_pred(hidden)], dim=1)
        return average_score_maps(score_maps, boxes, self.size, self.stride)


class ParameterFreeOutputLayers(FastRCNNOutputLayers):
    """The losses and the inference of Fast R-CNN, for a `PositionSensitivePooler`."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg, ShapeSpec(channels=1))
        del self.cls_score, self.bbox_pred

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:, :-4], x[:, -4:]


@ROI_HEADS_REGISTRY.register()
class RFCNROIHeads(StandardROIHeads):
    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shapes: InputShapes) -> dict[str, Any]:
        pooler = PositionSensitivePooler(
            get_single_input_shape(cfg, input_shapes),
            cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION,
        )
        return {
            "box_in_features": cfg.MODEL.ROI_HEADS.IN_FEATURES,
            "box_pooler": pooler,
            "box_head": nn.Identity(),
            "box_predictor": ParameterFreeOutputLayers(cfg),
        }
