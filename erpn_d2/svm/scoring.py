"""One-against-rest labels, and the scores that a search can maximize.

P: hyperparameter pairs, K: SVMs (one for two classes, otherwise one per class), n: samples.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Maps (P, K, n) decision values and (K, n) labels of -1 or +1 to (P,) scores.
type ScoreFunction = Callable[[Tensor, Tensor], Tensor]


def encode_one_vs_rest(class_indices: Tensor) -> Tensor:
    """Return the (K, n) labels, -1 or +1, of (n,) `class_indices`."""
    labels = 2 * F.one_hot(class_indices).T.contiguous() - 1
    return labels[1:] if len(labels) == 2 else labels


def decode_one_vs_rest(decision_values: Tensor) -> Tensor:
    """Return the (..., n) class indices that (..., K, n) `decision_values` predict."""
    if decision_values.shape[-2] == 1:
        return (decision_values[..., 0, :] > 0).long()
    return decision_values.argmax(dim=-2)


def compute_accuracy(decision_values: Tensor, labels: Tensor) -> Tensor:
    is_correct = decode_one_vs_rest(decision_values) == decode_one_vs_rest(labels)
    return is_correct.sum(dim=1) / labels.shape[1]


def compute_average_precision(decision_values: Tensor, labels: Tensor) -> Tensor:
    """Return the mean AP of the SVMs that have a positive sample."""
    order = decision_values.argsort(dim=2, descending=True, stable=True)
    is_positive = (labels > 0).expand_as(order).gather(2, order)
    ranks = torch.arange(1, labels.shape[1] + 1, device=labels.device)
    precision_sums = (is_positive.cumsum(dim=2) / ranks * is_positive).sum(dim=2)
    positive_counts = (labels > 0).sum(dim=1)
    return (precision_sums / positive_counts.clamp(min=1)).sum(dim=1) / (positive_counts > 0).sum()


SCORE_FUNCTIONS: dict[str, ScoreFunction] = {
    "accuracy": compute_accuracy,
    "average_precision": compute_average_precision,
}
