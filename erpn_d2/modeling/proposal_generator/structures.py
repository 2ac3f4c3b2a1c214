"""The padded batches that the modules of the first stage exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import cat
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...layers.boxes import decode_boxes
from ...layers.padding import batched_gather, count_valid, pad_and_stack, select_topk
from ..sampling import get_random_key

MISSING_INSTANCES_MESSAGE = 'Training requires ground truth: each input must have "instances".'


def pad_gt_boxes(gt_instances: list[Instances]) -> Tensor:
    """Return (N, G, 4) boxes with G >= 1. The padding is empty boxes, whose IoU is always 0."""
    return pad_and_stack([instances.gt_boxes.tensor for instances in gt_instances])


def stack_image_sizes_wh(image_sizes: Sequence[Any], device: torch.device) -> Tensor:
    """Convert (height, width) pairs, which are tensors in a trace, to (N, 2) widths and heights."""
    sizes = torch.stack([torch.as_tensor(size, device="cpu") for size in image_sizes])
    return sizes.flip(1).float().to(device, non_blocking=True)


@dataclass
class DensePrediction:
    """The head's output for every anchor, in float32: the input of assigners and losses."""

    anchors: Tensor  # (N, R, 4)
    valid_mask: Tensor  # (N, R) False for anchors to ignore
    logits: Tensor  # (N, R)
    deltas: Tensor  # (N, R, 4)
    hidden_features: list[Tensor]  # the head's (N, C, H, W) hidden feature map per level
    strides: list[int]  # per level
    image_sizes_wh: Tensor  # (N, 2) before padding
    box2box_transform: Box2BoxTransform
    random_key: Tensor | None = None  # set in a static graph, which cannot read host state
    proposal_cache: dict[Any, "PaddedProposals"] = field(default_factory=dict)

    def get_random_key(self) -> Tensor:
        """Return this iteration's `key` for `draw_uniform`."""
        return get_random_key(self.logits.device) if self.random_key is None else self.random_key

    def decode_boxes(self, anchor_indices: Tensor) -> Tensor:
        """Return the (N, ..., 4) predicted boxes of the anchors at (N, ...) `anchor_indices`."""
        deltas = batched_gather(self.deltas, anchor_indices)
        anchors = batched_gather(self.anchors, anchor_indices)
        transform = self.box2box_transform
        return decode_boxes(deltas, anchors, transform.weights, transform.scale_clamp)

    def find_nearby_anchors(self, boxes: Tensor, window_size: int) -> Tensor:
        """Find the anchors in a square window of positions around each box center, on all levels.

        Args:
            boxes: (N, G, 4).
            window_size: edge length of the window, in positions.
        Returns:
            (N, G, anchors in the windows) anchor indices.
        """
        grid_sizes = [feature_map.shape[-2:] for feature_map in self.hidden_features]
        position_count = sum([height * width for height, width in grid_sizes])
        anchors_per_position = self.logits.shape[1] // position_count
        x0, y0, x1, y1 = boxes.unbind(dim=2)
        positions, level_offset = [], 0
        for (height, width), stride in zip(grid_sizes, self.strides, strict=True):
            rows = _get_window_indices((y0 + y1) / (2 * stride), window_size, height)
            columns = _get_window_indices((x0 + x1) / (2 * stride), window_size, width)
            window = level_offset + rows[..., None] * width + columns[..., None, :]
            positions.append(window.flatten(2))
            level_offset += height * width
        anchor_offsets = torch.arange(anchors_per_position, device=boxes.device)
        return (cat(positions, dim=2)[..., None] * anchors_per_position + anchor_offsets).flatten(2)


def _get_window_indices(centers: Tensor, window_size: int, axis_length: int) -> Tensor:
    window_size = min(window_size, axis_length)
    starts = (centers - window_size / 2).round().long().clamp(0, axis_length - window_size)
    return starts[..., None] + torch.arange(window_size, device=centers.device)


@dataclass
class Assignment:
    """The training targets of the anchors: the output of an assigner."""

    objectness_targets: Tensor  # (N, R) in [0, 1]; 0 for negatives
    loss_mask: Tensor  # (N, R) True for anchors that contribute to the objectness loss
    positive_indices: Tensor  # (N, P) anchor indices
    matched_gt_boxes: Tensor  # (N, P, 4)
    valid_mask: Tensor  # (N, P) False for padding


@dataclass
class PaddedProposals:
    """Scored boxes. Padding and boxes below the minimum size have a logit of -inf."""

    boxes: Tensor  # (N, M, 4)
    logits: Tensor  # (N, M)

    @classmethod
    def from_instances(cls, proposals: list[Instances]) -> "PaddedProposals":
        return cls(
            pad_and_stack([x.proposal_boxes.tensor for x in proposals]),
            pad_and_stack([x.objectness_logits.float() for x in proposals], -torch.inf),
        )

    @property
    def valid_mask(self) -> Tensor:
        return self.logits > -torch.inf

    def gather(self, indices: Tensor) -> "PaddedProposals":
        """Select proposals by (N, ...) `indices`. The index M selects padding."""
        boxes = F.pad(self.boxes, (0, 0, 0, 1))
        logits = F.pad(self.logits, (0, 1), value=-torch.inf)
        return PaddedProposals(batched_gather(boxes, indices), batched_gather(logits, indices))

    def topk(self, k: int) -> "PaddedProposals":
        """Select each image's `k` highest-scoring proposals, in descending order."""
        logits, indices = select_topk(self.logits, k)
        return PaddedProposals(batched_gather(self.boxes, indices), logits)

    def to_instances(
        self, image_sizes: list[tuple[int, int]], counts: list[int] | None = None
    ) -> list[Instances]:
        """Remove the padding, which must be last.

        Args:
            image_sizes: (height, width) per image.
            counts: valid proposals per image. If None, counting them synchronizes.
        """
        counts = counts or count_valid(self.valid_mask)
        return [
            Instances(size, proposal_boxes=Boxes(boxes[:count]), objectness_logits=logits[:count])
            for size, boxes, logits, count in zip(
                image_sizes, self.boxes, self.logits, counts, strict=True
            )
        ]
