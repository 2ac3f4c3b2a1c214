"""Running the backbone on each proposal's warped crop. R: RoIs, C: channels."""

from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    ROI_HEADS_REGISTRY,
    StandardROIHeads,
    build_box_head,
)
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn
from torchvision.ops import roi_align

from erpn_d2.modeling import RCNNWithProposals, ResNetTrunk

from ..layers import InputShapes
from .classifier import SVMOutputLayers

_CONTEXT_FRACTION = 16 / 227  # of a crop, on each side


def warp_crops(images: Tensor, boxes: list[Boxes], size: int) -> Tensor:
    """Resize each box and its context to (R, 3, size, size). Outside the image, pixels are 0."""
    rois = convert_boxes_to_pooler_format(boxes)
    margins = (rois[:, 3:] - rois[:, 1:3]) * _CONTEXT_FRACTION / (1 - 2 * _CONTEXT_FRACTION)
    rois[:, 1:3] -= margins
    rois[:, 3:] += margins
    return roi_align(images, rois, size, aligned=True)


class CropPooler(nn.Module):
    """Returns the res5 features of each crop. `WarpedRCNN` sets `run_backbone`."""

    run_backbone: Callable[[Tensor], dict[str, Tensor]]

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return self.run_backbone(warp_crops(images[0], boxes, self.size))["res5"]


@ROI_HEADS_REGISTRY.register()
class CropROIHeads(StandardROIHeads):
    """Reads the images in place of the feature maps. `POOLER_RESOLUTION` is the crop size."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shapes: InputShapes) -> dict[str, Any]:
        crop_size = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        channels, size = 512 if cfg.MODEL.RESNETS.DEPTH < 50 else 2048, -(-crop_size // 32)
        head = build_box_head(cfg, ShapeSpec(channels=channels, height=size, width=size))
        return {
            "box_in_features": ["image"],
            "box_pooler": CropPooler(crop_size),
            "box_head": head,
            "box_predictor": SVMOutputLayers(cfg, head.output_shape),
        }

    def forward(self, images: ImageList, features: dict[str, Tensor], *args: Any) -> Any:
        return super().forward(images, {**features, "image": images.tensor}, *args)


@META_ARCH_REGISTRY.register()
class WarpedRCNN(RCNNWithProposals):
    """Shares the ResNet between the proposals and the crops."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        resnet = getattr(self.backbone, "bottom_up", self.backbone)
        if not isinstance(resnet, ResNetTrunk):
            raise ValueError(f"R-CNN needs a ResNetTrunk, got {type(resnet).__name__}.")
        # A method, because a second reference to the module would duplicate its state_dict keys.
        self.roi_heads.box_pooler.run_backbone = resnet.extract_features
