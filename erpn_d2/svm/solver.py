"""The SVM dual problem, solved by ADMM for a batch of hyperparameter pairs and folds.

With beta = y * alpha, the dual is: minimize beta K beta / 2 - y beta, where beta sums to zero and
each y * beta lies in [0, C]. ADMM alternates a linear solve with a clamp. A fold bounds its
held-out samples to zero, so all folds and classes share one factorization. The iteration count is
fixed, so the solver never synchronizes with the device.

P: hyperparameter pairs, F: problems (folds times classes), n: training samples, d: features.
"""

import torch
from torch import Tensor

_OVER_RELAXATION = 1.7
_RHO_SCALE = 3.0  # a penalty rho that is too high slows ADMM; one that is too low oscillates
_MAX_RHO_RATIO = 30.0  # between consecutive rounds


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the (..., m, n) squared distances between (..., m, d) `a` and (n, d) `b`."""
    squared_norms = a.square().sum(dim=-1)[..., None] + b.square().sum(dim=-1)
    return (squared_norms - 2 * a @ b.T).clamp(min=0)


def compute_rbf_kernel(squared_distances: Tensor, gamma: Tensor) -> Tensor:
    """Return the RBF kernel minus one, which preserves precision when `gamma` is small.

    The dual coefficients sum to zero, so the constant does not change the decision function.
    """
    return torch.expm1(-gamma * squared_distances)


def compute_decision_values(
    samples: Tensor, vectors: Tensor, coefficients: Tensor, intercept: Tensor, gamma: Tensor
) -> Tensor:
    """Evaluate the decision function, in float64: at a large C, the terms are 1e4 times their sum.

    Args:
        samples: (..., m, d) features.
        vectors, coefficients: (n, d) training samples and their (n,) or (n, K) coefficients.
        intercept, gamma: scalars; `intercept` may be (K,).

    Returns:
        (..., m) or (..., m, K) decision values.
    """
    x, vectors, coefficients = samples.double(), vectors.double(), coefficients.double()
    # One product gives the exponents 2 x.v - x.x - v.v, so there is only one (m, n) tensor.
    x_norms, v_norms = (rows.square().sum(dim=-1, keepdim=True) for rows in (x, vectors))
    left = torch.cat([2 * x, -x_norms, -torch.ones_like(x_norms)], dim=-1) * gamma
    right = torch.cat([vectors, torch.ones_like(v_norms), v_norms], dim=-1)
    sums = (left @ right.T).exp_() @ coefficients - coefficients.sum(dim=0)  # the kernel minus one
    return sums.to(samples.dtype) + intercept


def solve_dual(
    kernels: Tensor, labels: Tensor, C: Tensor, *, round_count: int, iterations_per_round: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve the dual problem for each hyperparameter pair and fold.

    Args:
        kernels: (P, n, n) kernel matrices.
        labels: (F, n) values of -1 or +1, or 0 for a held-out sample.
        C: (P,) regularization parameters.
        round_count: the number of factorizations. Each adapts rho to the previous round.
        iterations_per_round: ADMM iterations after each factorization.

    Returns:
        (P, F, n) dual coefficients, (P, F, 1) intercepts and a (P, F, n) support vector mask.
    """
    n = kernels.shape[-1]
    centered = kernels - kernels.mean(dim=1, keepdim=True)
    centered -= centered.mean(dim=2, keepdim=True)
    variance = centered.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None].clamp(min=0)
    # Keeps the system positive definite despite rounding.
    min_rho = 10 * torch.finfo(kernels.dtype).eps * n * variance

    C = C[:, None, None]
    lower, upper = (C * labels).clamp(max=0), (C * labels).clamp(min=0)
    rho = _RHO_SCALE * torch.maximum(1 / C, (variance / C).sqrt())
    unclamped = clamped = multipliers = torch.zeros_like(lower)
    for _ in range(round_count):
        rho = rho.maximum(min_rho)
        resolvent = _compute_resolvent(centered, rho)
        offset = labels @ resolvent / rho
        state = clamped + multipliers / rho
        for _ in range(iterations_per_round):
            unclamped = torch.baddbmm(offset, state.lerp(clamped, 2.0), resolvent)
            state = state.add(unclamped - clamped, alpha=_OVER_RELAXATION)
            clamped = state.clamp(lower, upper)
        multipliers = rho * (state - clamped)
        norm_ratio = _compute_norm(multipliers) / _compute_norm(clamped).clamp(min=1e-20)
        rho = (_RHO_SCALE * norm_ratio).clamp(rho / _MAX_RHO_RATIO, rho * _MAX_RHO_RATIO)
    # At large C, the decisions of the unclamped iterate converge long before the clamped one's.
    return unclamped, _compute_intercept(unclamped @ kernels, labels), clamped != 0


def _compute_norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)


def _compute_resolvent(centered_kernels: Tensor, rho: Tensor) -> Tensor:
    """Return (K / rho + I)^-1, projected onto the vectors that sum to zero."""
    system = centered_kernels / rho
    system.diagonal(dim1=1, dim2=2).add_(1)
    factor, _ = torch.linalg.cholesky_ex(system)
    return torch.cholesky_inverse(factor).sub_(1 / system.shape[-1])


def _compute_intercept(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return the midpoint of the interval that minimizes the hinge loss, as libsvm does.

    The loss's slope starts at minus the number of positives, and rises by one at each breakpoint.
    """
    breakpoints = (labels - outputs).masked_fill(labels == 0, torch.inf).sort(dim=-1).values
    positive_count = (labels > 0).sum(dim=-1, keepdim=True)
    last_index = (labels != 0).sum(dim=-1, keepdim=True) - 1
    indices = torch.cat([positive_count - 1, positive_count], dim=-1).minimum(last_index)
    interval = breakpoints.gather(-1, indices.clamp(min=0).expand(len(breakpoints), -1, -1))
    return interval.mean(dim=-1, keepdim=True)
