"""The recommended refiner: the SVM re-ranks proposals after NMS and may restore suppressed ones."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...config import DEFAULTS
from ...utils.checks import check_int_range, check_range
from ..proposal_generator.selection import ProposalSelector, get_nms_indices
from ..proposal_generator.structures import DensePrediction, PaddedProposals
from .bank import Samples
from .candidate_features import FEATURE_COUNT, extract_features, label_candidates
from .recall_fitter import MASKED_LOGIT, RecallFitter, fuse_scores
from .refiner import REFINER_REGISTRY, Refiner
from .settings import FitSettings

_DEFAULTS = DEFAULTS.ERPN.SVM


@REFINER_REGISTRY.register()
class CandidateRefiner(Refiner):
    """Adds the weighted SVM decision value to the logits of the top proposals after NMS.

    With a weight of zero, as before the first fit, the proposals are unchanged.

    Args:
        candidates: number of top proposals after NMS that are re-ranked.
        reserves: number of top suppressed boxes that are ranked with them, at a score penalty.
        reserve_nms_thresh: IoU threshold of the second NMS, which a reserve must pass.
        settings: fields of `FitSettings`.
    """

    @configurable
    def __init__(
        self,
        *,
        candidates: int = _DEFAULTS.CANDIDATES,
        reserves: int = _DEFAULTS.RESERVES,
        reserve_nms_thresh: float = _DEFAULTS.RESERVE_NMS_THRESH,
        **settings: Any,
    ) -> None:
        check_int_range("MODEL.ERPN.SVM.CANDIDATES", candidates, 2, 2000)
        check_int_range("MODEL.ERPN.SVM.RESERVES", reserves, 0, 2000)
        check_range("MODEL.ERPN.SVM.RESERVE_NMS_THRESH", reserve_nms_thresh, 0, 1, above=True)
        box_count = candidates + reserves
        shapes: dict[str, tuple[int, ...]] = {"features": (box_count, FEATURE_COUNT)}
        for name in "labels", "logits", "is_reserve", "coverage", "object":
            shapes[name] = (box_count,)
        super().__init__(RecallFitter(FitSettings(**settings), shapes), FEATURE_COUNT)
        self.candidate_count = candidates
        self.reserve_count = reserves
        self.reserve_nms_thresh = reserve_nms_thresh

    @classmethod
    def from_config(cls, cfg: CfgNode, hidden_shape: ShapeSpec | None = None) -> dict[str, Any]:
        svm = cfg.MODEL.ERPN.SVM
        return {
            "candidates": svm.CANDIDATES,
            "reserves": svm.RESERVES,
            "reserve_nms_thresh": svm.RESERVE_NMS_THRESH,
            **FitSettings.get_kwargs(cfg),
        }

    def forward(self, dense: DensePrediction, selector: ProposalSelector) -> PaddedProposals:
        candidates, is_reserve, keep = self._select_candidates(dense, selector)
        remaining = selector.decode_by_objectness(dense).gather(keep[:, self.candidate_count :])
        weight, penalty = self.scorer.weight, self.scorer.penalty
        decision_values = self.scorer(extract_features(candidates, dense.image_sizes_wh))
        logits = fuse_scores(candidates.logits, decision_values, is_reserve, weight, penalty)
        logits = logits.masked_fill(is_reserve & (weight == 0), -torch.inf)
        # The minimum decision value keeps the unscored proposals behind the candidates.
        remaining_logits = remaining.logits + weight * decision_values.amin(dim=1, keepdim=True)
        proposals = PaddedProposals(
            torch.cat([candidates.boxes, remaining.boxes], dim=1),
            torch.cat([logits, remaining_logits], dim=1),
        )
        return proposals.topk(selector.post_nms_topk)

    def extract_samples(
        self, dense: DensePrediction, gt_boxes: Tensor, assignment: Any, selector: ProposalSelector
    ) -> Samples:
        return self.extract_candidate_samples(dense, gt_boxes, selector)

    def extract_candidate_samples(
        self, dense: DensePrediction, gt_boxes: Tensor, selector: ProposalSelector
    ) -> Samples:
        """`extract_samples` without the assignment, which this refiner does not use."""
        candidates, is_reserve, _ = self._select_candidates(dense, selector)
        return {
            "features": extract_features(candidates, dense.image_sizes_wh),
            "logits": candidates.logits.clamp(min=-MASKED_LOGIT),
            "is_reserve": is_reserve,
            **label_candidates(candidates, gt_boxes),
        }

    def _select_candidates(
        self, dense: DensePrediction, selector: ProposalSelector
    ) -> tuple[PaddedProposals, Tensor, Tensor]:
        """
        Returns:
            The candidates and reserves in descending order of score; the (N, M) mask of the
            reserves; and the indices of all decoded proposals that NMS keeps.
        """
        proposals = selector.decode_by_objectness(dense)
        padding_index = proposals.logits.shape[1]
        box_count = self.candidate_count + self.reserve_count
        keep_count = max(self.candidate_count, selector.post_nms_topk)
        keep = get_nms_indices(proposals, selector.nms_thresh, keep_count)
        reserve_indices = get_nms_indices(proposals, self.reserve_nms_thresh, box_count)
        # The extra column is for `padding_index`, which is never a reserve.
        is_kept = F.pad(torch.zeros_like(proposals.logits), (0, 1), value=1.0)
        is_kept = is_kept.scatter(1, keep, 1) > 0
        is_duplicate = is_kept.gather(1, reserve_indices)
        reserve_indices = reserve_indices.masked_fill(is_duplicate, padding_index)
        # The proposals are sorted by score, so the smallest indices have the highest scores.
        reserve_indices = _select_smallest(reserve_indices, self.reserve_count)
        indices = torch.cat([keep[:, : self.candidate_count], reserve_indices], dim=1)
        indices = _select_smallest(indices, box_count)
        return proposals.gather(indices), ~is_kept.gather(1, indices), keep


def _select_smallest(indices: Tensor, count: int) -> Tensor:
    """Uses `topk`: Inductor would fuse `sort` into a kernel that takes 30 s to compile."""
    return indices.topk(count, dim=1, largest=False).values
