"""Proposal selection: top-k anchors, box decoding and NMS."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...layers import nms
from ...layers.boxes import clip_boxes, get_box_sizes
from ...layers.padding import select_topk
from .structures import DensePrediction, PaddedProposals


@dataclass(frozen=True)
class ProposalSelector:
    """`find_top_rpn_proposals` in fixed shapes. `pre_nms_topk` counts over all levels."""

    pre_nms_topk: int
    post_nms_topk: int
    nms_thresh: float
    min_box_size: float

    def __call__(self, dense: DensePrediction, scores: Tensor | None = None) -> PaddedProposals:
        """
        Args:
            scores: (N, R) scores that rank the anchors; by default the head's logits.
        Returns:
            `post_nms_topk` proposals per image, in descending order of score.
        """
        if scores is None:
            proposals = self.decode_by_objectness(dense)
        else:
            proposals = self._decode_topk(dense, scores)
        return proposals.gather(get_nms_indices(proposals, self.nms_thresh, self.post_nms_topk))

    def decode_by_objectness(self, dense: DensePrediction) -> PaddedProposals:
        """Return the clipped boxes of the `pre_nms_topk` anchors with the highest logits.

        The result is cached in `dense`, because the proposals and the SVM samples both need it.
        """
        key = self.pre_nms_topk, self.min_box_size
        if key not in dense.proposal_cache:
            dense.proposal_cache[key] = self._decode_topk(dense, dense.logits)
        return dense.proposal_cache[key]

    def _decode_topk(self, dense: DensePrediction, scores: Tensor) -> PaddedProposals:
        scores = scores.masked_fill(~(dense.valid_mask & (scores < torch.inf)), -torch.inf)
        scores, anchor_indices = select_topk(scores, self.pre_nms_topk)
        boxes = clip_boxes(dense.decode_boxes(anchor_indices).nan_to_num(), dense.image_sizes_wh)
        is_too_small = (get_box_sizes(boxes) <= self.min_box_size).any(dim=-1)
        return PaddedProposals(boxes, scores.masked_fill(is_too_small, -torch.inf))


def get_nms_indices(proposals: PaddedProposals, iou_threshold: float, max_count: int) -> Tensor:
    """Run NMS on proposals that are sorted by descending score.

    Returns:
        (N, max_count) indices of the kept proposals, padded with M for `PaddedProposals.gather`.
    """
    return nms(proposals.boxes, proposals.valid_mask, iou_threshold, max_count)
