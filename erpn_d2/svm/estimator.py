"""The classifier, with a scikit-learn style interface."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..utils.checks import check_int_range, get_choice
from .cross_validation import ITERATION_COUNT, CrossValidation
from .scoring import SCORE_FUNCTIONS, decode_one_vs_rest, encode_one_vs_rest
from .search import ParticleSwarm, Search
from .solver import (
    compute_decision_values,
    compute_rbf_kernel,
    compute_squared_distances,
    solve_dual,
)

MAX_SAMPLES = 10_000  # the final fit allocates several (n, n) float64 matrices
MAX_CLASSES = 1000  # and several (K, n) ones

_ROUND_COUNT, _ITERATIONS_PER_ROUND = 4, 80  # of ADMM, in the final fit
_PREDICTION_CHUNK_SIZE = 1024


@dataclass(eq=False)
class PSOSVM:
    """An RBF SVM whose C and gamma maximize a cross-validated score.

    With K > 2 classes it is K one-against-rest SVMs, which share C, gamma and the kernel matrix.
    It runs on the device of the `X` that is passed to `fit`. Features are not rescaled.

    Args:
        search: `ParticleSwarm`, `GridSearch` or `FixedParameters`.
        folds: the number of cross-validation folds.
        search_samples: the maximum number of samples in the search. The final fit uses all.
        seed: the seed of the folds and the search.
        scoring: "accuracy", or "average_precision", which is averaged over the SVMs.
        approximate: solve the final fit as the search does, in float32 and few iterations.

    Attributes:
        classes_: the sorted labels. With two, a positive decision value predicts the second.
        best_params_, best_score_: {"C", "gamma"} and their cross-validated score.
        search_result_: the search's final pairs, sorted by descending score.
        support_: the indices of the support vectors.
        center_, vectors_: the (d,) mean of the samples, and all (n, d) samples minus that mean.
        dual_coef_, intercept_: the (n,) dual coefficients and the scalar intercept; with K > 2
            classes, (n, K) and (K,).
    """

    search: Search = field(default_factory=ParticleSwarm)
    folds: int = 10
    search_samples: int = 1024
    seed: int = 0
    scoring: str = "accuracy"
    approximate: bool = False

    def __post_init__(self) -> None:
        get_choice("scoring", self.scoring, SCORE_FUNCTIONS)
        check_int_range("folds", self.folds, 2, 100)
        check_int_range("search_samples", self.search_samples, self.folds, MAX_SAMPLES)

    @torch.no_grad()
    def fit(
        self,
        X: Tensor,
        y: Tensor,
        groups: Tensor | None = None,
        *,
        initial_parameters: Tensor | None = None,
        iteration_fraction: float = 1.0,
    ) -> "PSOSVM":
        """Search for C and gamma, then fit to all samples.

        Args:
            X: (n, d) samples.
            y: (n,) labels of at least two classes.
            groups: (n,) group ids. The samples of a group stay in one fold.
            initial_parameters: an earlier `search_result_.parameters`, from which a swarm resumes.
            iteration_fraction: the fraction of its iterations that a swarm runs.

        Returns:
            `self`.
        """
        X = _validate_samples(X)
        self._check_sample_count(len(X))
        groups = None if groups is None else _validate_groups(groups, X)
        classes, class_indices = _validate_vector("y", y, X).unique(return_inverse=True)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"y must have 2 to {MAX_CLASSES} classes, got {len(classes)}: {classes[:5]}"
            )
        mean = X.mean(dim=0)  # distances between points far from the origin lose precision
        vectors = X - mean

        with torch.autocast(X.device.type, enabled=False):
            generator = torch.Generator(X.device).manual_seed(self.seed)
            cross_validation = CrossValidation(
                vectors,
                class_indices,
                groups,
                compute_score=SCORE_FUNCTIONS[self.scoring],
                fold_count=self.folds,
                max_samples=self.search_samples,
                generator=generator,
            )
            result = self.search(
                cross_validation, generator, initial_parameters, iteration_fraction
            )
            C, gamma = result.parameters[0].double()
            coefficients, intercept, support_mask = self._solve(vectors, class_indices, C, gamma)
        if not (coefficients.isfinite().all() & intercept.isfinite().all()):
            raise FloatingPointError("The SVM's solution contains NaN or Inf. Rescale X.")

        self.classes_, self.center_, self.vectors_ = classes, mean, vectors
        self.dual_coef_ = coefficients[0].T.squeeze(1).double()
        self.intercept_ = intercept.squeeze().double()
        self.support_ = support_mask[0].any(dim=0).nonzero().flatten()
        self.search_result_ = result
        self.best_params_ = {"C": float(C), "gamma": float(gamma)}
        self.best_score_ = float(result.fitness[0])
        return self

    def _solve(
        self, vectors: Tensor, class_indices: Tensor, C: Tensor, gamma: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        vectors = vectors.float() if self.approximate else vectors
        kernel = compute_rbf_kernel(compute_squared_distances(vectors, vectors), gamma)
        return solve_dual(
            kernel[None],
            encode_one_vs_rest(class_indices).to(kernel),
            C[None].to(kernel),
            round_count=1 if self.approximate else _ROUND_COUNT,
            iterations_per_round=ITERATION_COUNT if self.approximate else _ITERATIONS_PER_ROUND,
        )

    def decision_function(self, X: Tensor) -> Tensor:
        """Return the float64 decision values of (m, d) `X`: (m,), or (m, K) for K > 2 classes."""
        if not hasattr(self, "vectors_"):
            raise RuntimeError("This PSOSVM is not fitted yet: call fit(X, y) first")
        X = _validate_samples(X).to(self.vectors_.device)
        if X.shape[1] != len(self.center_):
            raise ValueError(f"X must have {len(self.center_)} features, got {X.shape[1]}")
        gamma = X.new_tensor(self.best_params_["gamma"])
        return torch.cat(
            [
                compute_decision_values(
                    chunk, self.vectors_, self.dual_coef_, self.intercept_, gamma
                )
                for chunk in (X - self.center_).split(_PREDICTION_CHUNK_SIZE)
            ]
        )

    def predict(self, X: Tensor) -> Tensor:
        """Return the (m,) labels of (m, d) `X`, from `classes_`."""
        decision_values = torch.atleast_2d(self.decision_function(X).t())
        return self.classes_[decode_one_vs_rest(decision_values)]

    def score(self, X: Tensor, y: Tensor) -> float:
        """Return the accuracy on (m, d) samples `X` with (m,) labels `y`."""
        predictions = self.predict(X)
        return float((predictions == _validate_vector("y", y, predictions)).double().mean())

    def _check_sample_count(self, sample_count: int) -> None:
        if sample_count > MAX_SAMPLES:
            raise ValueError(f"X must have at most {MAX_SAMPLES} samples, got {sample_count}")
        if sample_count < self.folds:
            raise ValueError(f"X must have at least folds={self.folds} samples, got {sample_count}")


def _validate_samples(X: Tensor) -> Tensor:
    # `torch.as_tensor` would move a tensor to the default device.
    X = (X if isinstance(X, Tensor) else torch.as_tensor(X)).double()
    if X.dim() != 2:
        raise ValueError(f"X must have shape (samples, features), got {tuple(X.shape)}")
    if not X.isfinite().all():
        raise ValueError("X contains NaN or Inf")
    return X


def _validate_vector(name: str, values: Tensor, X: Tensor) -> Tensor:
    """Return `values`, one for each row of `X`, as a tensor on the device of `X`."""
    values = torch.as_tensor(values, device=X.device)
    if values.shape != X.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(X)},), got {tuple(values.shape)}")
    if not values.isfinite().all():
        raise ValueError(f"{name} contains NaN or Inf")
    return values


def _validate_groups(groups: Tensor, X: Tensor) -> Tensor:
    groups = _validate_vector("groups", groups, X)
    if len(groups.unique()) < 2:
        raise ValueError("groups must have at least 2 distinct values, got 1")
    return groups
