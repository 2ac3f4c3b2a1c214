"""Score thresholding, NMS and box voting for a whole batch, in fixed shapes."""

from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...layers import iou, nms
from ...layers.boxes import box_area, clip_boxes
from ...layers.padding import batched_gather, count_valid, select_topk, split_chunks
from ..proposal_generator.structures import PaddedProposals

_VOTING_CHUNK_SIZE = 2**20  # box pairs; bounds memory


@dataclass
class PaddedDetections:
    """Detections in descending order of score. Padding has a score of -inf."""

    boxes: Tensor  # (N, D, 4)
    scores: Tensor  # (N, D)
    classes: Tensor  # (N, D)

    @property
    def valid_mask(self) -> Tensor:
        return self.scores > -torch.inf

    def to_instances(
        self, image_sizes: list[tuple[int, int]], counts: list[int] | None = None
    ) -> list[Instances]:
        """Remove the padding. See `PaddedProposals.to_instances`."""
        counts = counts or count_valid(self.valid_mask)
        return [
            Instances(
                image_size,
                pred_boxes=Boxes(self.boxes[index, : counts[index]]),
                scores=self.scores[index, : counts[index]],
                pred_classes=self.classes[index, : counts[index]],
            )
            for index, image_size in enumerate(image_sizes)
        ]


@dataclass
class PostProcessor:
    """Per-class NMS followed by box voting."""

    score_thresh: float
    nms_thresh: float
    topk_per_image: int  # negative: unlimited
    vote_thresh: float

    def __call__(
        self, boxes: Tensor, scores: Tensor, image_sizes_wh: Tensor
    ) -> tuple[PaddedDetections, Tensor]:
        """
        Args:
            boxes: (N, M, K or 1, 4).
            scores: (N, M, K); 0 for padding.
            image_sizes_wh: (N, 2).
        Returns:
            The detections, and the (N, D) index of each one's proposal.
        """
        class_count = scores.shape[2]
        is_finite = boxes.isfinite().all(dim=3)
        boxes = clip_boxes(boxes.nan_to_num().flatten(1, 2), image_sizes_wh).view_as(boxes)
        valid_mask = is_finite & (box_area(boxes) > 0) & (scores > self.score_thresh)
        boxes = boxes.expand(-1, -1, class_count, -1)
        scores = torch.where(valid_mask, scores, -torch.inf)

        # A proposal's scores sum to at most 1, which limits how many exceed the threshold.
        max_classes = min(int(class_count), int(1 / max(self.score_thresh, 1e-9)))
        top_scores, flat_indices = select_topk(scores.flatten(1), scores.shape[1] * max_classes)
        proposal_indices, classes = flat_indices // class_count, flat_indices % class_count
        image_indices = torch.arange(boxes.shape[0], device=boxes.device)[:, None]
        candidates = PaddedProposals(boxes[image_indices, proposal_indices, classes], top_scores)
        # Offsetting the boxes by class lets one NMS call treat the classes independently.
        offset_boxes = candidates.boxes + (classes * (image_sizes_wh.amax() + 1))[..., None]
        max_count = self.topk_per_image if self.topk_per_image >= 0 else top_scores.shape[1]
        keep = nms(offset_boxes, candidates.valid_mask, self.nms_thresh, max_count)

        kept = candidates.gather(keep)
        proposal_indices, classes = (
            batched_gather(x, keep % top_scores.shape[1]) for x in (proposal_indices, classes)
        )
        if self.vote_thresh < 1:
            chunk_size = max(1, _VOTING_CHUNK_SIZE // (max_count or 1))
            chunks = [split_chunks(x, chunk_size, 1) for x in (kept.boxes, classes)]
            voted_boxes = [
                self._vote_boxes(x, boxes[image_indices, :, c], scores[image_indices, :, c])
                for x, c in zip(*chunks, strict=True)
            ]
            kept.boxes = torch.cat(voted_boxes, dim=1)
        return PaddedDetections(kept.boxes, kept.logits, classes), proposal_indices

    def _vote_boxes(self, boxes: Tensor, voter_boxes: Tensor, voter_scores: Tensor) -> Tensor:
        """Move (N, D, 4) `boxes` to the weighted mean of their overlapping (N, D, M) voters."""
        boxes = boxes[:, :, None]
        is_overlapping = iou(boxes, voter_boxes) > self.vote_thresh
        weights = (voter_scores.clamp(min=0) * is_overlapping)[..., None]
        shifts = (weights * (voter_boxes - boxes)).sum(dim=2) / weights.sum(dim=2).clamp(min=1e-12)
        return boxes[:, :, 0] + shifts
