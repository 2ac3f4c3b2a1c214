"""Features of ten regions of each box, and iterated box regression. R: RoIs, C: channels."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    FPN,
    ROI_HEADS_REGISTRY,
    StandardROIHeads,
    build_box_head,
    build_resnet_backbone,
)
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from erpn_d2.modeling import VotingOutputLayers

from ..layers import InputShapes, MaxPooler, get_single_input_shape


class Region(NamedTuple):
    """Relative to a box that spans 0 to 1. A ring omits its central `inner_fraction`."""

    corners: tuple[float, float, float, float]
    inner_fraction: float = 0


def create_ring(inner_scale: float, outer_scale: float) -> Region:
    start, end = (1 - outer_scale) / 2, (1 + outer_scale) / 2
    return Region((start, start, end, end), inner_scale / outer_scale)


REGIONS = (
    Region((0, 0, 1, 1)),
    Region((0, 0, 0.5, 1)),
    Region((0.5, 0, 1, 1)),
    Region((0, 0, 1, 0.5)),
    Region((0, 0.5, 1, 1)),
    create_ring(0, 0.5),  # center
    create_ring(0.3, 0.8),
    create_ring(0.5, 1),  # border
    create_ring(0.8, 1.5),
    create_ring(1, 1.8),  # context
)


@BACKBONE_REGISTRY.register()
def build_narrow_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """An FPN of one level is a 1x1 and a 3x3 convolution. It narrows the input of the ten heads."""
    resnet = build_resnet_backbone(cfg, input_shape)
    return FPN(resnet, cfg.MODEL.RESNETS.OUT_FEATURES, cfg.MODEL.FPN.OUT_CHANNELS)


class RegionPooler(MaxPooler):
    """Pools one `Region` of each box. A bin whose center is inside a ring is 0."""

    def __init__(self, size: int, shape: ShapeSpec, region: Region) -> None:
        super().__init__(size, shape)
        offsets = ((torch.arange(size) + 0.5) / size - 0.5).abs()
        is_kept = offsets >= region.inner_fraction / 2
        self.mask = nn.Buffer(is_kept[:, None] | is_kept, persistent=False)
        self.corners = nn.Buffer(torch.tensor(region.corners).view(2, 2), persistent=False)

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        regions = []
        for image_boxes in boxes:
            starts, ends = image_boxes.tensor[:, None].split(2, dim=2)
            regions.append(Boxes((starts + self.corners * (ends - starts)).flatten(1)))
        return super().forward(features, regions) * self.mask


class MultiRegionPooler(nn.Module):
    """Gives each region its own box head, and concatenates their outputs."""

    def __init__(self, cfg: CfgNode, shape: ShapeSpec) -> None:
        super().__init__()
        size = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        pooled_shape = ShapeSpec(channels=shape.channels, height=size, width=size)
        heads = [build_box_head(cfg, pooled_shape) for _ in REGIONS]
        self.poolers = nn.ModuleList(RegionPooler(size, shape, region) for region in REGIONS)
        self.heads = nn.ModuleList(heads)
        self.output_shape = ShapeSpec(channels=sum(head.output_shape.channels for head in heads))

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        branches = zip(self.poolers, self.heads, strict=True)
        return torch.cat([head(pool(features, boxes)) for pool, head in branches], dim=1)


@ROI_HEADS_REGISTRY.register()
class MultiRegionROIHeads(StandardROIHeads):
    """At inference, scores the proposals and their regressed boxes. Both sets vote."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shapes: InputShapes) -> dict[str, Any]:
        if not cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG:
            raise ValueError("MR-CNN needs MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True.")
        pooler = MultiRegionPooler(cfg, get_single_input_shape(cfg, input_shapes))
        return {
            "box_in_features": cfg.MODEL.ROI_HEADS.IN_FEATURES,
            "box_pooler": pooler,
            "box_head": nn.Identity(),
            "box_predictor": VotingOutputLayers(cfg, pooler.output_shape),
        }

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        if self.training:
            return super()._forward_box(features, proposals)
        feature_maps = features[self.box_in_features[0]].split(1)
        return [self._detect(*pair) for pair in zip(feature_maps, proposals, strict=True)]

    def _detect(self, feature_map: Tensor, proposals: Instances) -> Instances:
        first_pass = self.box_predictor(self.box_pooler([feature_map], [proposals.proposal_boxes]))
        boxes = Boxes(self.box_predictor.predict_boxes(first_pass, [proposals])[0])
        boxes.clip(proposals.image_size)
        second_pass = self.box_predictor(self.box_pooler([feature_map], [boxes]))
        regressed = Instances(
            proposals.image_size,
            proposal_boxes=boxes,
            objectness_logits=proposals.objectness_logits,
        )
        predictions = [torch.cat(pair) for pair in zip(first_pass, second_pass, strict=True)]
        detections, _ = self.box_predictor.inference(
            predictions, [Instances.cat([proposals, regressed])]
        )
        return detections[0]
