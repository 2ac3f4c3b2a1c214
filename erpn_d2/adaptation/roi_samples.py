"""Sampling a bounded number of labeled RoIs from the views, for the SVMs and the box regressor."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.boxes import encode_boxes, get_box_sizes, match_boxes
from ..modeling.proposal_generator.structures import PaddedProposals
from ..modeling.roi_heads.svm_layers import MAX_VECTORS
from .views import MAX_CACHED_VIEWS, Labels, View

BACKGROUND, REGRESSION_ONLY = -1, -2  # values of `ROISamples.labels`
POSITIVE_COUNT = MAX_VECTORS // 2
NEGATIVE_COUNT = MAX_VECTORS  # the SVMs keep half of them
MAX_CLASSES = POSITIVE_COUNT // 2

_POSITIVE_IOU, _NEGATIVE_IOU, _REGRESSION_IOU = 0.55, 0.5, 0.45
_MIN_JITTERED_BOXES, _JITTERED_BOXES_PER_SAMPLE = 100, 2
_JITTER_STD_RANGE = 0.045, 0.195  # of each edge, as a fraction of the box's size
_RANK_OFFSET, _JITTERED_NEGATIVE_WEIGHT = 5, 0.05


class ROISamples(NamedTuple):
    features: Tensor  # (R, C), from `ROIEmbedding.pool`
    labels: Tensor  # (R,) class index, BACKGROUND or REGRESSION_ONLY
    deltas: Tensor  # (R, 4) to the matched ground-truth box
    image_indices: Tensor  # (R,)
    view_indices: Tensor  # (R,)


class ROISampleCollector:
    """Gives each view a share of the samples, so the total does not depend on their number.

    Args:
        roi_heads: `SVMROIHeads`.
        labels: those of every view.
        class_weights: (K,) sampling weight of one ground-truth box of each class.
    """

    def __init__(
        self,
        roi_heads: Any,
        labels: list[Labels],
        class_weights: Tensor,
        generator: torch.Generator,
    ) -> None:
        if (count := len(torch.cat([x.classes for x in labels]).unique())) > MAX_CLASSES:
            raise ValueError(
                f"The images have {count} classes, but refitting learns at most {MAX_CLASSES}. "
                "Use erpn train."
            )
        self._embedding = roi_heads.svm_head.embedding
        self._delta_weights = roi_heads.box_predictor.box2box_transform.weights
        self._class_weights, self._generator = class_weights, generator
        view_weights = torch.stack([class_weights[x.classes].sum() for x in labels]).cpu()
        has_proposals = torch.arange(len(labels)) < MAX_CACHED_VIEWS
        self._positive_counts = _apportion(view_weights, POSITIVE_COUNT)
        self._negative_counts = _apportion(has_proposals, NEGATIVE_COUNT)
        self._regression_counts = _apportion(view_weights, MAX_VECTORS)
        self._samples: list[ROISamples] = []

    def add_view(self, index: int, view: View, proposals: PaddedProposals | None = None) -> None:
        """Sample from jittered ground-truth boxes and from the `proposals` of view `index`."""
        image_index, gt_boxes, gt_classes = view.labels
        gt_weights = self._class_weights[gt_classes]
        boxes = self._jitter_boxes(gt_boxes, gt_weights, self._regression_counts[index])
        negative_weights = boxes.new_full((len(boxes),), _JITTERED_NEGATIVE_WEIGHT)
        if proposals is not None:
            proposal_boxes = proposals.boxes[proposals.valid_mask]
            ranks = torch.arange(len(proposal_boxes), device=boxes.device)
            boxes = torch.cat([boxes, proposal_boxes])
            negative_weights = torch.cat([negative_weights, (ranks + _RANK_OFFSET).rsqrt()])
        gt_boxes = F.pad(gt_boxes, (0, 0, 0, 1))  # an empty box, for an image without ground truth
        gt_classes, gt_weights = F.pad(gt_classes, (0, 1)), F.pad(gt_weights, (0, 1))
        ious, gt_indices = (x[0] for x in match_boxes(boxes[None], gt_boxes[None]))

        def sample_matches(min_iou: float, count: int) -> Tensor:
            is_match = ious >= min_iou
            match_counts = gt_indices[is_match].bincount(minlength=len(gt_boxes)).clamp(min=1)
            return self._sample(is_match * (gt_weights / match_counts)[gt_indices], count)

        positives = sample_matches(_POSITIVE_IOU, self._positive_counts[index])
        negatives = self._sample(
            negative_weights * (ious < _NEGATIVE_IOU), self._negative_counts[index]
        )
        regressed = sample_matches(_REGRESSION_IOU, self._regression_counts[index])
        labels = torch.cat(
            [
                gt_classes[gt_indices[positives]],
                torch.full_like(negatives, BACKGROUND),
                torch.full_like(regressed, REGRESSION_ONLY),
            ]
        )
        indices = torch.cat([positives, negatives, regressed])
        if len(indices):
            boxes, gt_boxes = boxes[indices], gt_boxes[gt_indices[indices]]
            self._samples.append(
                ROISamples(
                    self._embedding.pool(view.features, boxes[None]),
                    labels,
                    encode_boxes(boxes, gt_boxes, self._delta_weights),
                    torch.full_like(labels, image_index),
                    torch.full_like(labels, index),
                )
            )

    def get_samples(self) -> ROISamples:
        """Return the samples of all views, and release them."""
        samples, self._samples = self._samples, []
        return ROISamples(*map(torch.cat, zip(*samples, strict=True)))

    def _jitter_boxes(self, gt_boxes: Tensor, gt_weights: Tensor, sample_count: int) -> Tensor:
        if not len(gt_boxes):
            return gt_boxes
        count = max(_MIN_JITTERED_BOXES, _JITTERED_BOXES_PER_SAMPLE * sample_count)
        boxes = gt_boxes[torch.multinomial(gt_weights, count, True, generator=self._generator)]
        stds = boxes.new_empty(count, 1).uniform_(*_JITTER_STD_RANGE, generator=self._generator)
        noise = torch.empty_like(boxes).normal_(generator=self._generator)
        # The limit keeps the size positive.
        boxes = boxes + (stds * noise).clamp(-0.45, 0.45) * get_box_sizes(boxes).repeat(1, 2)
        return torch.cat([gt_boxes, boxes])

    def _sample(self, weights: Tensor, count: int) -> Tensor:
        """Return at most `count` distinct indices that have a positive weight."""
        keys = weights / torch.empty_like(weights).exponential_(generator=self._generator)
        return keys.topk(min(count, int((weights > 0).sum()))).indices


def _apportion(weights: Tensor, total: int) -> list[int]:
    """Split `total` into integers that are proportional to `weights`."""
    sums = weights.double().cumsum(dim=0)
    boundaries = (sums * total / sums[-1]).round().long()
    return boundaries.diff(prepend=boundaries.new_zeros(1)).tolist()
