"""Cross-validated scores of a batch of (C, gamma) pairs."""

import torch
from torch import Tensor

from .scoring import ScoreFunction, encode_one_vs_rest
from .solver import compute_rbf_kernel, compute_squared_distances, solve_dual

ITERATION_COUNT = 40  # of ADMM: enough to rank the pairs
# Kernel matrix entries per chunk of pairs. On a CPU, a chunk fits in the cache.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**19, 2**26


class CrossValidation:
    """The fitness function of the search.

    Args:
        samples: (n, d) features.
        labels: (n,) class indices, each of which occurs.
        groups: (n,) ids of at least two groups, each of which stays in one fold. If None, the
            folds are stratified by class.
        compute_score: evaluates the held-out decision values.
        fold_count: the number of folds.
        max_samples: the maximum size of the stratified random subset that is used.
        generator: the source of random numbers, on the device of `samples`.
    """

    def __init__(
        self,
        samples: Tensor,
        labels: Tensor,
        groups: Tensor | None,
        *,
        compute_score: ScoreFunction,
        fold_count: int,
        max_samples: int,
        generator: torch.Generator,
    ) -> None:
        device = samples.device
        permutation = torch.randperm(len(labels), generator=generator, device=device)
        indices_by_class = permutation[labels[permutation].argsort(stable=True)]
        sample_count = min(len(labels), max_samples)
        positions = torch.linspace(0, len(labels) - 1, sample_count, device=device).round().long()
        subset = indices_by_class[positions]
        if groups is None:
            fold_indices = torch.arange(sample_count, device=device) % fold_count
        else:
            fold_indices = groups[subset].unique(return_inverse=True)[1] % fold_count
        # (fold_count, sample_count)
        self.holdout_mask = fold_indices == torch.arange(fold_count, device=device)[:, None]
        self.labels = encode_one_vs_rest(labels)[:, subset].float()  # (K, sample_count)
        self.compute_score = compute_score
        self.squared_distances = compute_squared_distances(samples[subset], samples[subset]).float()

    def __call__(self, parameters: Tensor) -> Tensor:
        """Return the (P,) scores of (P, 2) pairs of C and gamma."""
        chunk_size = _CPU_CHUNK_SIZE if parameters.is_cpu else _ACCELERATOR_CHUNK_SIZE
        chunks = parameters.float().split(max(1, chunk_size // self.squared_distances.numel()))
        return torch.cat([self._score_pairs(*chunk.T) for chunk in chunks])

    def _score_pairs(self, C: Tensor, gamma: Tensor) -> Tensor:
        kernels = compute_rbf_kernel(self.squared_distances, gamma[:, None, None])
        holdout_mask = self.holdout_mask[:, None]
        train_labels = self.labels * ~holdout_mask  # (F, K, n)
        coefficients, intercepts, _ = solve_dual(
            kernels,
            train_labels.flatten(0, 1),
            C,
            round_count=1,
            iterations_per_round=ITERATION_COUNT,
        )
        decision_values = (coefficients @ kernels + intercepts).unflatten(1, train_labels.shape[:2])
        return self.compute_score((decision_values * holdout_mask).sum(dim=1), self.labels)
