"""Sampling of the second stage's training RoIs for a whole batch, in fixed shapes."""

from dataclasses import dataclass

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ...layers.boxes import box_area, clip_boxes, get_box_sizes, match_boxes
from ...layers.padding import batched_gather
from ..proposal_generator.structures import PaddedProposals
from ..sampling import ROI_STREAM, draw_uniform, subsample_labels

_MAX_JITTER = 0.18  # shift of an edge, as a fraction of the box's width or height
_MAX_JITTERED_PER_CLASS = 24  # more would only enlarge the gradient of single-object images


@dataclass
class SampledROIs:
    """Training RoIs. The padding repeats valid RoIs, so it does not distort batch statistics."""

    boxes: Tensor  # (N, S, 4)
    gt_boxes: Tensor  # (N, S, 4) the box with the highest IoU
    gt_indices: Tensor  # (N, S)
    gt_classes: Tensor  # (N, S) K for background
    valid_mask: Tensor  # (N, S) False for the padding, which is last
    foreground_mask: Tensor  # (N, S) False for background and padding

    def to_instances(self, targets: list[Instances]) -> list[Instances]:
        """Remove the padding, and copy every "gt_" field of the matched `targets`."""
        masks = torch.stack([self.valid_mask, self.foreground_mask])
        roi_counts, foreground_counts = masks.sum(dim=2).tolist()
        log_sample_counts(sum(roi_counts), sum(foreground_counts), len(roi_counts))
        instances = []
        for image_index, (target, roi_count) in enumerate(zip(targets, roi_counts, strict=True)):
            rows = image_index, slice(roi_count)
            fields = {
                "proposal_boxes": Boxes(self.boxes[rows]),
                "gt_classes": self.gt_classes[rows],
            }
            if len(target):
                fields["gt_boxes"] = Boxes(self.gt_boxes[rows])
                for name, values in target.get_fields().items():
                    if name.startswith("gt_") and name not in fields:
                        fields[name] = values[self.gt_indices[rows]]
            instances.append(Instances(target.image_size, **fields))
        return instances


def log_sample_counts(roi_count: float, foreground_count: float, image_count: int) -> None:
    """Store the mean numbers of foreground and background RoIs per image."""
    storage = get_event_storage()
    storage.put_scalar("roi_head/num_fg_samples", foreground_count / image_count)
    storage.put_scalar("roi_head/num_bg_samples", (roi_count - foreground_count) / image_count)


@dataclass
class ROISampler:
    """Detectron2's RoI sampling, with jittered ground-truth boxes and class balancing.

    A short proposal list has too few positives to learn many classes from. The fields are the
    arguments of `ERPNROIHeads` of the same names.
    """

    proposal_matcher: Matcher
    batch_size_per_image: int
    positive_fraction: float
    num_classes: int
    jittered_rois: int
    proposal_append_gt: bool
    class_balance: float
    seed: int

    def __call__(
        self,
        proposals: PaddedProposals,
        gt_boxes: Tensor,
        gt_classes: Tensor,
        image_sizes_wh: Tensor,
        random_key: Tensor,
    ) -> SampledROIs:
        """
        Args:
            gt_boxes: (N, G, 4), padded with empty boxes.
            gt_classes: (N, G).
            image_sizes_wh: (N, 2).
            random_key: the `key` of `draw_uniform`.
        """
        is_gt = box_area(gt_boxes) > 0
        box_counts = gt_classes.new_zeros(gt_classes.shape[0], self.num_classes + 1)
        box_counts.scatter_add_(1, gt_classes, is_gt.long())
        class_sizes = (box_counts.gather(1, gt_classes) * is_gt).clamp(min=1)
        class_rarity = class_sizes.amax(dim=1, keepdim=True) / class_sizes
        gt_weights = is_gt * class_rarity**self.class_balance
        class_counts = (is_gt / class_sizes).sum(dim=1, keepdim=True).round()

        box_count = self.jittered_rois + proposals.boxes.shape[1]
        box_count += gt_boxes.shape[1] if self.proposal_append_gt else 0
        lengths = [4 * self.jittered_rois, self.jittered_rois, box_count]
        uniform = draw_uniform(random_key, self.seed, ROI_STREAM, gt_boxes.shape[0], sum(lengths))
        shifts, quantiles, random_keys = uniform.split(lengths, dim=1)
        max_counts = _MAX_JITTERED_PER_CLASS * class_counts
        jittered_boxes = _jitter_boxes(gt_boxes, gt_weights, max_counts, shifts, quantiles)
        jittered_boxes = clip_boxes(jittered_boxes, image_sizes_wh)
        box_groups = [jittered_boxes, proposals.boxes]
        mask_groups = [box_area(jittered_boxes) > 0, proposals.valid_mask]
        if self.proposal_append_gt:  # last, so that its padding changes no other box's random key
            box_groups.append(gt_boxes)
            mask_groups.append(is_gt)
        boxes, is_box = torch.cat(box_groups, dim=1), torch.cat(mask_groups, dim=1)

        ious, gt_indices = match_boxes(boxes, gt_boxes)
        labels = self._label_ious(ious)
        positive_mask, negative_mask = is_box & (labels == 1), is_box & (labels == 0)
        # Raising a uniform key to the power 1 / weight gives weighted sampling.
        exponents = batched_gather(gt_weights, gt_indices).clamp(min=1).reciprocal()
        random_keys = torch.where(positive_mask, random_keys**exponents, random_keys)
        sample_count, fraction = self.batch_size_per_image, self.positive_fraction
        indices, valid_mask = subsample_labels(
            positive_mask, negative_mask, sample_count, fraction, random_keys
        )
        columns = torch.arange(indices.shape[1], device=indices.device)
        valid_counts = valid_mask.sum(dim=1, keepdim=True).clamp(min=1)
        indices = batched_gather(indices, columns % valid_counts)
        boxes, gt_indices, positive_mask = (
            batched_gather(x, indices) for x in (boxes, gt_indices, positive_mask)
        )
        matched_classes = batched_gather(gt_classes, gt_indices)
        return SampledROIs(
            boxes=boxes,
            gt_boxes=batched_gather(gt_boxes, gt_indices),
            gt_indices=gt_indices,
            gt_classes=matched_classes.masked_fill(~positive_mask, self.num_classes),
            valid_mask=valid_mask,
            foreground_mask=valid_mask & positive_mask,
        )

    def _label_ious(self, ious: Tensor) -> Tensor:
        """Apply the matcher's thresholds. Calling the matcher would synchronize."""
        matcher = self.proposal_matcher
        labels = torch.full_like(ious, matcher.labels[0])
        for index in range(1, len(matcher.labels)):
            labels.masked_fill_(ious >= matcher.thresholds[index], matcher.labels[index])
        return labels


def _jitter_boxes(
    gt_boxes: Tensor, gt_weights: Tensor, max_counts: Tensor, shifts: Tensor, quantiles: Tensor
) -> Tensor:
    """Sample J ground-truth boxes per image, with replacement, and shift their edges.

    Args:
        gt_weights: (N, G) sampling weights.
        max_counts: (N, 1); boxes from this index on are empty.
        shifts, quantiles: (N, J * 4) and (N, J) uniform random values.
    Returns:
        (N, J, 4) boxes.
    """
    cumulative_weights = gt_weights.cumsum(dim=1)
    thresholds = quantiles * cumulative_weights[:, -1:]
    gt_indices = (cumulative_weights[:, None] < thresholds[..., None]).sum(dim=2)
    boxes = batched_gather(gt_boxes, gt_indices)
    boxes = boxes * (torch.arange(boxes.shape[1], device=boxes.device) < max_counts)[..., None]
    box_sizes = get_box_sizes(boxes).repeat(1, 1, 2)
    return boxes.addcmul(box_sizes, shifts.view_as(boxes) - 0.5, value=2 * _MAX_JITTER)
