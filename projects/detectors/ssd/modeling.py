"""torchvision's SSD, behind Detectron2's interface, on any registered backbone."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    META_ARCH_REGISTRY,
    build_backbone,
    detector_postprocess,
)
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD, SSDHead

from erpn_d2.modeling import ResNetTrunk

from ..layers import ShapedBackbone, build_conv

# The default boxes of SSD300, by level. The scales are fractions of the input.
_ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
_SCALES = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
_RESNET_LEVELS = ("res3", "res4", "res5")
_EXTRA_CHANNELS = 256


def create_level_shapes(channel_counts: list[int]) -> dict[str, ShapeSpec]:
    """Name the levels p3, p4 and so on, after the logarithms of their strides."""
    return {f"p{i}": ShapeSpec(channels=c, stride=2**i) for i, c in enumerate(channel_counts, 3)}


@BACKBONE_REGISTRY.register()
class SSDResNet(ShapedBackbone):
    """res3 to res5, and three extra blocks that each halve the resolution."""

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__()
        self.bottom_up = ResNetTrunk(cfg, input_shape)
        channel_counts = [self.bottom_up.output_shape()[name].channels for name in _RESNET_LEVELS]
        self.extras = nn.ModuleList()
        while len(channel_counts) < len(_ASPECT_RATIOS):
            reduction = build_conv(channel_counts[-1], _EXTRA_CHANNELS // 2, 1)
            downsampling = build_conv(_EXTRA_CHANNELS // 2, _EXTRA_CHANNELS, 3, stride=2)
            self.extras.append(nn.Sequential(reduction, downsampling))
            channel_counts.append(_EXTRA_CHANNELS)
        self.shapes = create_level_shapes(channel_counts)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(images)
        levels = [features[name] for name in _RESNET_LEVELS]
        for block in self.extras:
            levels.append(block(levels[-1]))
        return dict(zip(self.shapes, levels, strict=True))


class _Float32Head(SSDHead):
    """Under autocast, torchvision would decode the boxes in half precision."""

    def forward(self, x: list[Tensor]) -> dict[str, Tensor]:
        return {name: output.float() for name, output in super().forward(x).items()}


class _Float32BoxGenerator(DefaultBoxGenerator):
    def forward(self, image_list: Any, feature_maps: list[Tensor]) -> list[Tensor]:
        return super().forward(image_list, [x[:, :0].float() for x in feature_maps])


@META_ARCH_REGISTRY.register()
class SingleShotDetector(SSD):
    """Warps each input to a square of `INPUT.MIN_SIZE_TEST`. The backbone outputs six levels."""

    def __init__(self, cfg: CfgNode) -> None:
        backbone, heads, size = build_backbone(cfg), cfg.MODEL.ROI_HEADS, cfg.INPUT.MIN_SIZE_TEST
        channel_counts = [shape.channels for shape in backbone.output_shape().values()]
        if size <= 0 or len(channel_counts) != len(_ASPECT_RATIOS):
            raise ValueError(
                f"SSD needs a positive INPUT.MIN_SIZE_TEST and {len(_ASPECT_RATIOS)} backbone "
                f"levels, got {size} and {len(channel_counts)}."
            )
        generator = _Float32BoxGenerator(_ASPECT_RATIOS, scales=_SCALES)
        label_count = heads.NUM_CLASSES + 1  # torchvision's label 0 is the background
        super().__init__(
            backbone,
            generator,
            (size, size),
            label_count,
            cfg.MODEL.PIXEL_MEAN,
            cfg.MODEL.PIXEL_STD,
            _Float32Head(channel_counts, generator.num_anchors_per_location(), label_count),
            score_thresh=heads.SCORE_THRESH_TEST,
            nms_thresh=heads.NMS_THRESH_TEST,
            detections_per_img=cfg.TEST.DETECTIONS_PER_IMAGE,
        )

    def forward(self, records: list[dict[str, Any]]) -> Any:
        device = next(self.parameters()).device
        images = [record["image"].to(device).float() for record in records]
        if self.training:
            gt_instances = [record["instances"].to(device) for record in records]
            targets = [
                {"boxes": x.gt_boxes.tensor, "labels": x.gt_classes + 1} for x in gt_instances
            ]
            return {f"loss_{name}": x for name, x in super().forward(images, targets).items()}
        outputs = []
        for record, detections in zip(records, super().forward(images), strict=True):
            height, width = record["image"].shape[1:]
            instances = Instances(
                (height, width),
                pred_boxes=Boxes(detections["boxes"]),
                scores=detections["scores"],
                pred_classes=detections["labels"] - 1,
            )
            output_size = record.get("height", height), record.get("width", width)
            outputs.append({"instances": detector_postprocess(instances, *output_size)})
        return outputs
