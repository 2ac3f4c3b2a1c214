"""The inference state of a fitted SVM, in fixed-shape buffers."""

import torch
from torch import Tensor, nn

from ...layers.padding import split_chunks
from ...svm import PSOSVM
from ...svm.solver import compute_decision_values

_ROW_CHUNK_SIZE = 2048


class SVMScorer(nn.Module):
    """Evaluates the SVM's decision function, which is zero before the first fit.

    Args:
        max_samples: maximum number of support vectors. Unused rows have zero coefficients.
        feature_count: D, the number of features per sample.
    """

    scale: Tensor  # (D,)
    centre: Tensor  # (D,) mean of the scaled training features
    vectors: Tensor  # (max_samples, D)
    coefficients: Tensor  # (max_samples,)
    intercept: Tensor
    gamma: Tensor
    weight: Tensor  # of the decision value in the refined logit
    penalty: Tensor  # subtracted from the logit of a box that NMS suppressed
    fitted: Tensor

    def __init__(self, max_samples: int, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("vectors", torch.zeros(max_samples, feature_count))
        self.register_buffer("coefficients", torch.zeros(max_samples))
        for name in "intercept", "gamma", "weight", "penalty":
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("fitted", torch.tensor(False))

    def load_svm(self, svm: PSOSVM, scale: Tensor) -> None:
        """Copy the state of `svm`, which was fitted to features multiplied by the (D,) `scale`."""
        vector_count = len(svm.vectors_)
        self.scale.copy_(scale)
        self.centre.copy_(svm.center_)
        self.vectors.zero_()[:vector_count] = svm.vectors_
        self.coefficients.zero_()[:vector_count] = svm.dual_coef_
        self.intercept.copy_(svm.intercept_)
        self.gamma.fill_(svm.best_params_["gamma"])
        self.fitted.fill_(True)

    def forward(self, features: Tensor) -> Tensor:
        """Return the (...) decision values of (..., D) `features`."""
        rows = features.flatten(end_dim=-2) * self.scale - self.centre
        state = self.vectors, self.coefficients, self.intercept, self.gamma
        values = [compute_decision_values(x, *state) for x in split_chunks(rows, _ROW_CHUNK_SIZE)]
        return torch.cat(values).view(features.shape[:-1])
