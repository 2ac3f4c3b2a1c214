"""How well a preset's anchors cover a dataset's boxes, before any training."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import annotations_to_instances
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_anchor_generator
from detectron2.structures import Boxes, pairwise_iou

from erpn_d2.modeling import InterspersedAnchorGenerator

_IOU_THRESHOLD = 0.5


def compute_anchor_coverage(
    cfg: CfgNode, stride: int, records: Sequence[dict[str, Any]], short_edge: int
) -> float:
    """Return the percentage of the boxes that an anchor overlaps with an IoU of at least 0.5."""
    generator = build_anchor_generator(cfg, [ShapeSpec(stride=stride)]).eval()
    best_ious = []
    for record in records:
        scale = short_edge / min(record["height"], record["width"])
        height, width = (round(record[key] * scale) for key in ("height", "width"))
        features = [torch.empty(1, 0, -(-height // stride), -(-width // stride))]
        if isinstance(generator, InterspersedAnchorGenerator):  # it needs the unpadded size
            sizes_wh = torch.tensor([[width, height]], dtype=torch.float32)
            anchors = Boxes(generator.generate_anchors(features, sizes_wh)[0][0])
        else:
            (anchors,) = generator(features)
        if cfg.MODEL.ERPN.INSIDE_ONLY:
            anchors = anchors[anchors.inside_box((height, width))]
        boxes = annotations_to_instances(record["annotations"], (height, width)).gt_boxes
        boxes.scale(scale, scale)
        best_ious.append(torch.nn.functional.pad(pairwise_iou(boxes, anchors), (0, 1)).amax(dim=1))
    return 100 * float((torch.cat(best_ious) >= _IOU_THRESHOLD).float().mean())
