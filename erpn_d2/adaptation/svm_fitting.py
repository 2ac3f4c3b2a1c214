"""Fitting `SVMROIHeads`: the embedding, the SVMs, the box regressor and the calibration."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..modeling.proposal_generator.structures import PaddedProposals
from ..modeling.roi_heads.svm_heads import SVMBoxHead
from ..modeling.roi_heads.svm_layers import (
    EMBEDDING_DIM,
    KernelExpansion,
    ROIEmbedding,
    compute_unit_kernel,
)
from ..svm import PSOSVM, FixedParameters, ParticleSwarm
from ..svm.search import Search
from .calibration import fit_calibration, label_detections
from .roi_samples import BACKGROUND, NEGATIVE_COUNT, REGRESSION_ONLY, ROISamples
from .views import View

DEFAULT_SEARCH = ParticleSwarm(particles=6, steps=3, c_range=(1, 20), gamma_range=(0.5, 2.5))

_FOLD_COUNT = 4
_SEARCH_SAMPLES = 768
_PCA_SAMPLES = 2048
_WHITENING_POWER = 0.65  # of the singular values; 1 would amplify the noise
_HARD_NEGATIVE_FRACTION = 0.25
_REGRESSION_GAMMA, _REGRESSION_PENALTY = 1.0, 0.5


def fit_svm_heads(
    roi_heads: Any,
    samples: ROISamples,
    views: Sequence[View],
    proposals: Sequence[PaddedProposals],
    search: Search,
    seed: int,
) -> dict[str, float]:
    """Fit `roi_heads.svm_head`, and return its "C" and "gamma".

    Args:
        views, proposals: the first views of `samples`, on which the scores are calibrated.
    """
    head: SVMBoxHead = roi_heads.svm_head
    if not (samples.labels == BACKGROUND).any():
        raise ValueError("The images have no background: every proposal overlaps a labeled box.")
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(samples.labels), generator=generator).to(samples.labels.device)
    _fit_embedding(head.embedding, samples.features[order[:_PCA_SAMPLES]], seed)
    samples = _select_samples(samples._replace(features=head.embedding(samples.features)), order)

    # The views of an image are in one fold, unless no other image has an object.
    is_by_image = len(samples.image_indices[samples.labels >= 0].unique()) > 1
    if not is_by_image:
        samples = samples._replace(image_indices=samples.view_indices)
    samples, parameters = _search_and_mine_negatives(samples, search, seed)

    groups = [x.labels.image_index if is_by_image else i for i, x in enumerate(views)]
    logits, is_true_positive = _detect_out_of_fold(
        roi_heads, samples, parameters, groups, views, proposals
    )
    _fit_head(head, samples, parameters)
    head.calibration.copy_(fit_calibration(logits, is_true_positive))
    return {"C": parameters.C, "gamma": parameters.gamma}


def _select_samples(samples: ROISamples, indices: Tensor) -> ROISamples:
    return ROISamples(*(values[indices] for values in samples))


def _fit_embedding(embedding: ROIEmbedding, features: Tensor, seed: int) -> None:
    """Set the mean, and project on the partly whitened principal components."""
    embedding.mean.copy_(features.mean(dim=0))
    rank = min(EMBEDDING_DIM, *features.shape)
    with torch.random.fork_rng([features.device] if features.is_cuda else []):
        torch.manual_seed(seed)
        _, values, components = torch.svd_lowrank(embedding.normalize(features), rank, niter=1)
    scales = (values / values[0].clamp(min=1e-6)).clamp(min=1e-2) ** -_WHITENING_POWER
    embedding.projection.zero_()[:rank] = (components * scales).T


def _search_and_mine_negatives(
    samples: ROISamples, search: Search, seed: int
) -> tuple[ROISamples, FixedParameters]:
    """Fit on random negatives, then replace some with the hardest ones. `samples` are shuffled."""
    is_negative, is_positive = samples.labels == BACKGROUND, samples.labels >= 0
    negative_ranks, negative_count = is_negative.cumsum(dim=0), NEGATIVE_COUNT // 2
    subset = _select_samples(
        samples, is_positive | is_negative & (negative_ranks <= negative_count)
    )
    svm = PSOSVM(search, _FOLD_COUNT, _SEARCH_SAMPLES, seed, "average_precision", approximate=True)
    svm.fit(subset.features, subset.labels, subset.image_indices)

    random_count = round((1 - _HARD_NEGATIVE_FRACTION) * negative_count)
    is_candidate = is_negative & (negative_ranks > random_count)
    candidates = is_candidate.nonzero().flatten()
    is_kept = ~is_candidate
    if len(candidates):
        decision_values = svm.decision_function(samples.features[candidates])
        scores = _drop_background(decision_values).amax(dim=1)
        hard_count = min(negative_count - random_count, len(candidates))
        is_kept[candidates[scores.topk(hard_count).indices]] = True
    return _select_samples(samples, is_kept), FixedParameters(**svm.best_params_)


def _drop_background(values: Tensor) -> Tensor:
    """Return the (n, K) columns of the object classes, from values as `PSOSVM` shapes them."""
    return values[:, None] if values.dim() == 1 else values[:, 1:]


def _detect_out_of_fold(
    roi_heads: Any,
    samples: ROISamples,
    parameters: FixedParameters,
    groups: list[int],
    views: Sequence[View],
    proposals: Sequence[PaddedProposals],
) -> tuple[Tensor, Tensor]:
    """Return the uncalibrated logits of held-out detections, and which are true positives."""
    roi_heads = copy.deepcopy(roi_heads)
    roi_heads.svm_head.calibration.copy_(torch.tensor([1.0, 0.0]))
    roi_heads.box_predictor.test_score_thresh = 0.01
    first_views = {group: groups.index(group) for group in groups}
    fold_groups = sorted(first_views)
    results = []
    for fold in range(min(_FOLD_COUNT, len(fold_groups))):
        held_out = fold_groups[fold::_FOLD_COUNT]
        is_held_out = torch.isin(samples.image_indices, samples.labels.new_tensor(held_out))
        train_samples = _select_samples(samples, ~is_held_out)
        if not ((train_samples.labels >= 0).any() and (train_samples.labels == BACKGROUND).any()):
            continue
        _fit_head(roi_heads.svm_head, train_samples, parameters)
        for index in map(first_views.__getitem__, held_out):
            view = views[index]
            detections = roi_heads.detect(view.features, proposals[index], view.image_sizes_wh)
            results.append(label_detections(detections, view.labels))
    empty = samples.features.new_empty(0)
    logits, is_true_positive = map(torch.cat, zip((empty, empty), *results, strict=True))
    return logits, is_true_positive


def _fit_head(head: SVMBoxHead, samples: ROISamples, parameters: FixedParameters) -> None:
    is_regressed = samples.labels == REGRESSION_ONLY
    _fit_regressor(head.regressor, samples.features[is_regressed], samples.deltas[is_regressed])
    vectors, labels = samples.features[~is_regressed], samples.labels[~is_regressed]
    # There is nothing to search, so the cross-validation is as small as possible.
    svm = PSOSVM(parameters, folds=2, search_samples=2, approximate=True).fit(vectors, labels)
    classes = svm.classes_[1:]
    coefficients = torch.zeros_like(head.classifier.coefficients[:, : len(vectors)])
    coefficients[classes] = _drop_background(svm.dual_coef_).T.float()
    intercepts = torch.zeros_like(head.classifier.intercepts)
    intercepts[classes] = _drop_background(svm.intercept_[None])[0].float()
    # `PSOSVM` expands the kernel minus one.
    intercepts -= coefficients.sum(dim=1)
    head.classifier.set_state(vectors, coefficients, intercepts, parameters.gamma)
    head.class_mask.zero_()[classes] = True


def _fit_regressor(regressor: KernelExpansion, vectors: Tensor, deltas: Tensor) -> None:
    """Fit a kernel ridge regression, which predicts zero deltas far from all `vectors`."""
    kernel = compute_unit_kernel(vectors, vectors, _REGRESSION_GAMMA)
    kernel.diagonal().add_(_REGRESSION_PENALTY)
    coefficients = torch.cholesky_solve(deltas, torch.linalg.cholesky(kernel))
    regressor.set_state(vectors, coefficients.T, deltas.new_zeros(4), _REGRESSION_GAMMA)
