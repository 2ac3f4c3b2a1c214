"""A grid of cells that each predict B boxes with confidences, and one class distribution.

N: images, H and W: the grid, B: boxes per cell, K: classes, G: objects. A box is encoded as its
center's offset in the cell, and the square roots of its width and height over `_GRID_SIZE` cells.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

from ..layers import build_conv

_GRID_SIZE = 7  # the published grid spans the image; here the grid grows with the input
_BOX_COUNT = 2
_HIDDEN_CHANNELS = 256
_COORDINATE_WEIGHT, _NO_OBJECT_WEIGHT = 5, 0.5


def decode_boxes(codes: Tensor, cells_xy: Tensor, stride: int) -> Tensor:
    """Convert (..., 4) `codes` in the (..., 2) cells to XYXY boxes in pixels."""
    centers, sizes = codes[..., :2] + cells_xy, _GRID_SIZE * codes[..., 2:] ** 2
    return box_convert(stride * torch.cat([centers, sizes], dim=-1), "cxcywh", "xyxy")


def compute_losses(
    box_outputs: Tensor, class_probs: Tensor, gt_instances: Instances, stride: int
) -> dict[str, Tensor]:
    """Return the sums of squared errors of one image.

    Args:
        box_outputs: (H, W, B, 5) box codes and confidences.
        class_probs: (H, W, K).
    """
    centers, sizes = (box_convert(gt_instances.gt_boxes.tensor, "xyxy", "cxcywh") / stride).split(
        2, 1
    )
    cells_xy = centers.long()
    # A cell predicts only the first object whose center it contains.
    is_kept = ~(cells_xy[:, None] == cells_xy).all(dim=2).tril(-1).any(dim=1)
    gt_codes = torch.cat([centers - cells_xy, (sizes / _GRID_SIZE).sqrt()], dim=1)[is_kept]
    gt_instances, cells_xy = gt_instances[is_kept], cells_xy[is_kept]
    columns, rows = cells_xy.unbind(dim=1)

    boxes = decode_boxes(box_outputs[rows, columns, :, :4].detach(), cells_xy[:, None], stride)
    gt_boxes = gt_instances.gt_boxes.tensor
    ious = torch.stack([box_iou(x, gt_boxes).diagonal() for x in boxes.unbind(1)], dim=1)  # (G, B)
    best_ious, box_indices = ious.max(dim=1)
    responsible = box_outputs[rows, columns, box_indices]  # (G, 5)
    no_object_error = box_outputs[..., 4].square().sum() - responsible[:, 4].square().sum()
    gt_probs = F.one_hot(gt_instances.gt_classes, class_probs.shape[2])
    return {
        "loss_box": _COORDINATE_WEIGHT * (responsible[:, :4] - gt_codes).square().sum(),
        "loss_object": (responsible[:, 4] - best_ious).square().sum(),
        "loss_no_object": _NO_OBJECT_WEIGHT * no_object_error,
        "loss_cls": (class_probs[rows, columns] - gt_probs).square().sum(),
    }


class GridHead(nn.Module):
    """Returns (N, H, W, B, 5) box codes and confidences, and (N, H, W, K) class probabilities."""

    def __init__(self, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            build_conv(in_channels, _HIDDEN_CHANNELS, 3),
            build_conv(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS, 3),
        )
        self.box_layer = Conv2d(_HIDDEN_CHANNELS, 5 * _BOX_COUNT, 1)
        self.cls_score = Conv2d(_HIDDEN_CHANNELS, class_count, 1)

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(features[0])
        box_outputs, logits = (
            layer(hidden).float().permute(0, 2, 3, 1) for layer in (self.box_layer, self.cls_score)
        )
        codes, confidences = (box_outputs / 8).unflatten(3, (_BOX_COUNT, 5)).split([4, 1], dim=4)
        # Linear, because a squared error has almost no gradient behind a saturated sigmoid.
        return torch.cat([codes + 0.5, confidences], dim=4), logits.softmax(dim=3)


@META_ARCH_REGISTRY.register()
class YOLO(DenseDetector):
    """Predicts from the backbone's last feature map."""

    def __init__(self, cfg: CfgNode) -> None:
        backbone, heads = build_backbone(cfg), cfg.MODEL.ROI_HEADS
        *_, (name, shape) = backbone.output_shape().items()
        head = GridHead(shape.channels, heads.NUM_CLASSES)
        super().__init__(
            backbone, head, [name], pixel_mean=cfg.MODEL.PIXEL_MEAN, pixel_std=cfg.MODEL.PIXEL_STD
        )
        self.stride, self.max_detections = shape.stride, cfg.TEST.DETECTIONS_PER_IMAGE
        self.thresholds = heads.SCORE_THRESH_TEST, heads.NMS_THRESH_TEST

    def forward_training(
        self, images: ImageList, features: Any, predictions: Any, gt_instances: list[Instances]
    ) -> dict[str, Tensor]:
        image_losses = [
            compute_losses(box_outputs, class_probs, targets, self.stride)
            for box_outputs, class_probs, targets in zip(*predictions, gt_instances, strict=True)
        ]
        object_count = max(sum(map(len, gt_instances)), len(gt_instances))
        return {
            name: torch.stack([losses[name] for losses in image_losses]).sum() / object_count
            for name in image_losses[0]
        }

    def forward_inference(
        self, images: ImageList, features: Any, predictions: Any
    ) -> list[Instances]:
        box_outputs, class_probs = predictions
        rows, columns = (torch.arange(n, device=self.device) for n in class_probs.shape[1:3])
        cells_xy = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)
        boxes = decode_boxes(box_outputs[..., :4], cells_xy[:, :, None], self.stride)
        # Detectron2 expects a last column for the background.
        scores = F.pad(box_outputs[..., 4:].clamp(0, 1) * class_probs[:, :, :, None], (0, 1))
        return [
            fast_rcnn_inference_single_image(*inputs, *self.thresholds, self.max_detections)[0]
            for inputs in zip(
                boxes.flatten(1, 3), scores.flatten(1, 3), images.image_sizes, strict=True
            )
        ]
