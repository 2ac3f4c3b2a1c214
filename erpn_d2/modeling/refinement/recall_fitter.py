"""An SVM fitter that selects the weight of the decision value by recall on held-out images."""

import itertools

import torch
from torch import Tensor

from .bank import Samples
from .fitter import SVMFitter
from .scorer import SVMScorer

MASKED_LOGIT = 1e3  # finite magnitude that ranks a box last when subtracted from its logit

# (weight, penalty) pairs. The first leaves the head's ranking unchanged.
_FUSION_GRID = [
    (0, MASKED_LOGIT),
    *itertools.product((0.125, 0.25, 0.5, 1, 2, 4), (20, 4, 2, 1, 0.5)),
]
_RECALL_LIMITS = (10, 30, 100)


def fuse_scores(
    logits: Tensor, decision_values: Tensor, is_reserve: Tensor, weight: Tensor, penalty: Tensor
) -> Tensor:
    """Return the refined logits. The arguments are broadcast."""
    return logits + weight * decision_values - penalty * is_reserve


class RecallFitter(SVMFitter):
    """Fits on half of the images, and selects weight and penalty by recall on the other half.

    The bank must also have the head's "logits", "is_reserve", and the fields of `label_candidates`.
    """

    def get_holdout_mask(self, image_ids: Tensor) -> Tensor:
        return image_ids % 2 == 1

    def draw_random_keys(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        # The sampling probability decreases with rank, since the top ranks determine recall.
        ranks = torch.arange(1, labels.shape[1] + 1, device=labels.device)
        return super().draw_random_keys(labels, generator) ** ranks.sqrt()

    def compute_feature_scale(self, features: Tensor) -> Tensor:
        return 1 / (features.std(dim=0).clamp(min=1e-2) * features.shape[1] ** 0.5)

    def select_weight(self, scorer: SVMScorer, samples: Samples, holdout_mask: Tensor) -> None:
        row_indices = holdout_mask.nonzero().flatten()
        samples = {name: tensor[row_indices] for name, tensor in samples.items()}
        grid = scorer.weight.new_tensor(_FUSION_GRID)
        best_pair = grid[:1]
        if len(row_indices) > 1:
            weights, penalties = grid.T[:, :, None, None]
            decision_values = scorer(samples["features"])
            scores = fuse_scores(
                samples["logits"], decision_values, samples["is_reserve"], weights, penalties
            )
            recalled = _count_recalled_boxes(scores, samples["object"].long(), samples["coverage"])
            gains = recalled - recalled[:1]
            # A gain must exceed its standard error, and AR@100 must not decrease.
            image_gains = gains.mean(dim=2)
            lower_bounds = (
                image_gains.mean(dim=1) - image_gains.std(dim=1) / len(row_indices) ** 0.5
            )
            lower_bounds = lower_bounds.masked_fill(gains[..., -1].sum(dim=1) < 0, -torch.inf)
            best_pair = grid[lower_bounds.argmax(dim=0, keepdim=True)]
        scorer.weight.copy_(best_pair[0, 0])
        scorer.penalty.copy_(best_pair[0, 1])


def _count_recalled_boxes(scores: Tensor, gt_ids: Tensor, coverage: Tensor) -> Tensor:
    """
    Args:
        scores: (grid size, S, M).
        gt_ids, coverage: (S, M); see `label_candidates`.
    Returns:
        (grid size, S, recall limits) recalled ground-truth boxes, averaged over IoU thresholds.
    """
    order = scores.argsort(dim=2, descending=True, stable=True)
    gt_ids = gt_ids.expand_as(order).gather(2, order)
    coverage = coverage.expand_as(order).gather(2, order)
    counts = [
        torch.zeros_like(coverage)
        .scatter_reduce(2, gt_ids[..., :limit], coverage[..., :limit], "amax")
        .sum(dim=2)
        for limit in _RECALL_LIMITS
    ]
    return torch.stack(counts, dim=2)
