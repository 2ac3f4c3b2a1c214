"""The paper's refiner: the SVM replaces the objectness classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...layers.padding import batched_gather
from ..proposal_generator.selection import ProposalSelector
from ..proposal_generator.structures import Assignment, DensePrediction, PaddedProposals
from ..sampling import SVM_STREAM, draw_uniform, subsample_labels
from .bank import Samples
from .fitter import SVMFitter
from .refiner import REFINER_REGISTRY, Refiner
from .settings import FitSettings

_SAMPLES_PER_IMAGE = 256


@REFINER_REGISTRY.register()
class AnchorRefiner(Refiner):
    """Ranks all valid anchors by SVM decision value, or by the head's logits before the first fit.

    A sample is the head's normalized hidden feature at the anchor's position. The anchor's log
    width and height are appended, because several anchors share a position.

    Args:
        hidden_channels: channels of the head's hidden feature map.
        settings: fields of `FitSettings`.
    """

    @configurable
    def __init__(self, *, hidden_channels: int, **settings: Any) -> None:
        feature_count = hidden_channels + 2
        shapes = {"features": (_SAMPLES_PER_IMAGE, feature_count), "labels": (_SAMPLES_PER_IMAGE,)}
        super().__init__(SVMFitter(FitSettings(**settings), shapes), feature_count)

    @classmethod
    def from_config(cls, cfg: CfgNode, hidden_shape: ShapeSpec) -> dict[str, Any]:
        return {"hidden_channels": hidden_shape.channels, **FitSettings.get_kwargs(cfg)}

    def forward(self, dense: DensePrediction, selector: ProposalSelector) -> PaddedProposals:
        anchor_count = dense.valid_mask.shape[1]
        # Skipping the invalid anchors would synchronize on other devices.
        if dense.valid_mask.is_cpu and not (
            torch.compiler.is_compiling() or torch.jit.is_tracing()
        ):
            anchor_count = int(dense.valid_mask.sum(dim=1).max())
        anchor_indices = dense.valid_mask.float().topk(anchor_count, sorted=False).indices
        decision_values = self.scorer(_extract_features(dense, anchor_indices))
        scores = dense.logits.scatter(1, anchor_indices, decision_values)
        return selector(dense, torch.where(self.scorer.fitted, scores, dense.logits))

    def extract_samples(
        self,
        dense: DensePrediction,
        gt_boxes: Tensor,
        assignment: Assignment,
        selector: ProposalSelector,
    ) -> Samples:
        seed = self.fitter.settings.seed
        random_keys = draw_uniform(dense.get_random_key(), seed, SVM_STREAM, *dense.logits.shape)
        labels = torch.where(assignment.objectness_targets > 0, 1, -1) * assignment.loss_mask
        anchor_indices, is_sampled = subsample_labels(
            labels > 0, labels < 0, _SAMPLES_PER_IMAGE, 0.5, random_keys
        )
        padding = (0, _SAMPLES_PER_IMAGE - anchor_indices.shape[1])  # for tiny images
        return {
            "features": _extract_features(dense, F.pad(anchor_indices, padding)),
            "labels": F.pad(batched_gather(labels, anchor_indices) * is_sampled, padding),
        }


def _extract_features(dense: DensePrediction, anchor_indices: Tensor) -> Tensor:
    """Return the (N, K, D) features of the anchors at (N, K) `anchor_indices`."""
    levels = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in dense.hidden_features]
    hidden_features = torch.cat(levels, dim=1)
    position_indices = anchor_indices // (dense.logits.shape[1] // hidden_features.shape[1])
    anchors = batched_gather(dense.anchors, anchor_indices)
    relative_sizes = (anchors[..., 2:] - anchors[..., :2]) / dense.image_sizes_wh[:, None]
    hidden_features = batched_gather(hidden_features, position_indices).float()
    return torch.cat([F.normalize(hidden_features, dim=2), relative_sizes.log()], dim=2)
