"""Compare the time and test accuracy of PSOSVM and scikit-learn, at equal candidates and folds."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn import datasets
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from erpn_d2.svm import PSOSVM, ParticleSwarm

from ..common import create_parser, format_table, get_default_device

# 72 candidates, as many as the default swarm evaluates, over the same ranges.
_GRID = {
    "C": np.geomspace(ParticleSwarm.c_range[0], ParticleSwarm.c_range[1], 8),
    "gamma": np.geomspace(ParticleSwarm.gamma_range[0], ParticleSwarm.gamma_range[1], 9),
}
_FOLDS = StratifiedKFold(PSOSVM.folds)
_TEST_SAMPLE_COUNT = 5000


def fit_grid_search(X: np.ndarray, y: np.ndarray) -> GridSearchCV:
    return GridSearchCV(SVC(), _GRID, cv=_FOLDS, n_jobs=torch.get_num_threads()).fit(X, y)


def fit_precomputed_search(X: np.ndarray, y: np.ndarray) -> SVC:
    """Search the same grid, computing each kernel matrix once for all values of C and folds."""
    distances = euclidean_distances(X, squared=True)
    accuracy_sums: dict[tuple[Any, Any], float] = defaultdict(float)
    for gamma in _GRID["gamma"]:
        kernel = np.exp(-gamma * distances)
        for train_indices, test_indices in _FOLDS.split(X, y):
            train_kernel = kernel[np.ix_(train_indices, train_indices)]
            test_kernel = kernel[np.ix_(test_indices, train_indices)]
            for C in _GRID["C"]:
                svm = SVC(C=C, kernel="precomputed").fit(train_kernel, y[train_indices])
                accuracy_sums[C, gamma] += svm.score(test_kernel, y[test_indices])
    C, gamma = max(accuracy_sums, key=accuracy_sums.__getitem__)
    return SVC(C=C, gamma=gamma).fit(X, y)


def time_fit(fit: Callable[..., Any], *data: Any) -> tuple[Any, float]:
    """Return the fitted estimator and the seconds."""
    start_time = time.perf_counter()
    return fit(*data), time.perf_counter() - start_time


def benchmark_speed(sample_counts: list[int], device: str) -> list[list[Any]]:
    total_count = max(sample_counts) + _TEST_SAMPLE_COUNT
    X, y = datasets.make_classification(total_count, 40, n_informative=10, random_state=0)
    X = scale(X)
    test_data = X[-_TEST_SAMPLE_COUNT:], y[-_TEST_SAMPLE_COUNT:]
    fit_grid_search(X[:60], y[:60])  # starts the worker processes
    rows = []
    for sample_count in sample_counts:
        data = X[:sample_count], y[:sample_count]
        svm, seconds = time_fit(PSOSVM().fit, *(torch.tensor(a, device=device) for a in data))
        grid_search, grid_seconds = time_fit(fit_grid_search, *data)
        _, precomputed_seconds = time_fit(fit_precomputed_search, *data)
        ratios = seconds / grid_seconds, seconds / precomputed_seconds
        accuracies = (100 * estimator.score(*test_data) for estimator in (svm, grid_search))
        rows.append([sample_count, seconds, *ratios, *accuracies])
    return rows


def benchmark_accuracy(split_count: int, device: str) -> list[list[Any]]:
    cancer_features, cancer_labels = datasets.load_breast_cancer(return_X_y=True)
    digit_pixels, digit_labels = datasets.load_digits(return_X_y=True)
    tasks = {
        "breast cancer": (scale(cancer_features), cancer_labels),
        "digits, 8 vs. rest": (digit_pixels / 16, digit_labels == 8),
        "digits, odd vs. even": (digit_pixels / 16, digit_labels % 2),
    }
    rows = []
    for name, data in tasks.items():
        accuracies = []
        for seed in range(split_count):
            X, X_test, y, y_test = train_test_split(*data, train_size=300, random_state=seed)
            svm = PSOSVM(seed=seed).fit(torch.tensor(X, device=device), torch.tensor(y))
            accuracies.append([e.score(X_test, y_test) for e in (svm, fit_grid_search(X, y))])
        rows.append([name, *100 * np.mean(accuracies, axis=0)])
    return rows


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 1000, 3000])
    parser.add_argument("--repeats", type=int, default=5, help="splits of each public dataset")
    parser.add_argument("--device", default=get_default_device())
    args = parser.parse_args()

    accuracy_headers = ["PSOSVM accuracy", "GridSearchCV accuracy"]
    headers = ["Samples", "PSOSVM, s", "Time / GridSearchCV", "Time / precomputed"]
    rows = benchmark_speed(args.sizes, args.device)
    print(format_table([*headers, *accuracy_headers], rows, precision=2), "\n")
    if args.repeats:
        rows = benchmark_accuracy(args.repeats, args.device)
        print(format_table(["Dataset, 300 samples", *accuracy_headers], rows, precision=2))


if __name__ == "__main__":
    main()
