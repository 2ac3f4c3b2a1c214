import functools

import numpy as np
import pytest
import torch
from sklearn import datasets
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from erpn_d2.svm import PSOSVM, FixedParameters
from erpn_d2.svm.estimator import MAX_SAMPLES
from erpn_d2.svm.scoring import compute_average_precision, encode_one_vs_rest
from erpn_d2.svm.search import C_RANGE, GAMMA_RANGE


@functools.cache
def load_dataset(name):
    """Return X_train, y_train, X_test and y_test."""
    if name == "cancer":
        X, y = datasets.load_breast_cancer(return_X_y=True)
        X = scale(X)
    elif name == "digit_8_vs_rest":
        X, y = datasets.load_digits(return_X_y=True)
        X, y = X / 16, (y == 8).astype(int)
    else:
        X, y = datasets.make_moons(900, noise=0.3, random_state=0)
    order = np.random.default_rng(0).permutation(len(y))
    return X[order[:301]], y[order[:301]], X[order[301:]], y[order[301:]]


def to_tensors(device, *arrays):
    return [torch.tensor(array, device=device) for array in arrays]


DATASET_NAMES = ["cancer", "digit_8_vs_rest", "moons"]
RANGE_CORNERS = [(C, gamma) for C in C_RANGE for gamma in GAMMA_RANGE]


@pytest.mark.parametrize("name", DATASET_NAMES)
@pytest.mark.parametrize(("C", "gamma"), [*RANGE_CORNERS, (1.0, 0.05), (100.0, 0.5)])
def test_predictions_match_scikit_learn(device, name, C, gamma):
    X, y, X_test, _ = load_dataset(name)
    svm = PSOSVM(FixedParameters(C, gamma)).fit(*to_tensors(device, X, y))
    predictions = svm.predict(*to_tensors(device, X_test))
    expected = SVC(C=C, gamma=gamma).fit(X, y).predict(X_test)
    assert predictions.device.type == device
    assert (predictions.cpu().numpy() == expected).mean() >= 0.99


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_decision_values_and_support_match_scikit_learn(device, name):
    X, y, X_test, _ = load_dataset(name)
    svm = PSOSVM(FixedParameters(10.0, 0.05)).fit(*to_tensors(device, X, y))
    reference = SVC(C=10.0, gamma=0.05, tol=1e-6).fit(X, y)
    values = svm.decision_function(*to_tensors(device, X_test)).cpu()
    np.testing.assert_allclose(values, reference.decision_function(X_test), atol=0.01)
    assert len(set(svm.support_.tolist()) ^ set(reference.support_)) <= 2


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_swarm_accuracy_matches_grid_search(device, name):
    X, y, X_test, y_test = load_dataset(name)
    grid = {"C": np.geomspace(*C_RANGE, 4), "gamma": np.geomspace(*GAMMA_RANGE, 6)}
    reference_accuracy = GridSearchCV(SVC(), grid, cv=3).fit(X, y).score(X_test, y_test)
    svm = PSOSVM().fit(*to_tensors(device, X, y))
    assert svm.score(*to_tensors(device, X_test, y_test)) >= reference_accuracy - 0.015


def test_predictions_use_training_labels():
    X, y, X_test, _ = to_tensors("cpu", *load_dataset("moons"))
    binary_predictions, signed_predictions = (
        PSOSVM().fit(X, labels).predict(X_test) for labels in (y, 2 * y - 1)
    )
    assert set(binary_predictions.tolist()) == {0, 1}
    assert torch.equal(2 * binary_predictions - 1, signed_predictions)


def test_seed_determines_search_result():
    X, y, *_ = to_tensors("cpu", *load_dataset("moons"))
    first, repeated, reseeded = (PSOSVM(seed=seed).fit(X, y).best_params_ for seed in (1, 1, 2))
    assert first == repeated != reseeded


def test_constant_features_predict_majority_class():
    X, y = torch.ones(30, 3), torch.arange(30) < 20
    assert PSOSVM().fit(X, y).predict(X).all()


def test_fit_handles_duplicate_samples_with_large_offset():
    X, y, X_test, y_test = to_tensors("cpu", *load_dataset("moons"))
    svm = PSOSVM(FixedParameters(1.0, 1.0)).fit(X.repeat(2, 1) + 1e7, y.repeat(2))
    assert svm.score(X_test + 1e7, y_test) > 0.88


def test_fit_handles_single_sample_class():
    X, y = torch.randn(20, 2), torch.arange(20) == 0
    assert PSOSVM().fit(X, y).score(X, y) >= 0.95


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (torch.rand(20, 2), torch.ones(20), "2 to 1000 classes, got 1"),
        (torch.rand(1001, 2), torch.arange(1001), "2 to 1000 classes, got 1001"),
        (torch.rand(6, 2), torch.arange(6) % 2, "at least folds=10 samples, got 6"),
        (torch.full((20, 2), torch.nan), torch.arange(20) % 2, "X contains NaN"),
        (torch.rand(20, 2), torch.full((20,), torch.nan), "y contains NaN"),
        (torch.rand(20), torch.arange(20) % 2, "X must have shape"),
        (torch.rand(20, 2), torch.arange(19) % 2, "y must have shape"),
        (torch.rand(MAX_SAMPLES + 1, 1), torch.arange(MAX_SAMPLES + 1) % 2, "at most 10000"),
    ],
)
def test_fit_rejects_invalid_input(X, y, message):
    with pytest.raises(ValueError, match=message):
        PSOSVM().fit(X, y)


def test_predict_rejects_unfitted_svm_and_wrong_feature_count():
    with pytest.raises(RuntimeError, match="not fitted"):
        PSOSVM().predict(torch.rand(2, 2))
    svm = PSOSVM().fit(torch.rand(20, 2), torch.arange(20) % 2)
    with pytest.raises(ValueError, match="2 features, got 3"):
        svm.predict(torch.rand(2, 3))


@pytest.mark.parametrize(("approximate", "tolerance"), [(False, 0.01), (True, 0.1)])
def test_multiclass_decision_values_match_scikit_learn(device, approximate, tolerance):
    X, y = datasets.load_digits(return_X_y=True)
    X, y, X_test, y_test = X[:300] / 16, 10 * y[:300], X[300:500] / 16, 10 * y[300:500]
    svm = PSOSVM(FixedParameters(5.0, 0.1), approximate=approximate).fit(*to_tensors(device, X, y))
    expected = OneVsRestClassifier(SVC(C=5.0, gamma=0.1)).fit(X, y)
    decision_values = svm.decision_function(torch.tensor(X_test)).cpu()
    np.testing.assert_allclose(decision_values, expected.decision_function(X_test), atol=tolerance)
    accuracy = svm.score(*to_tensors(device, X_test, y_test))
    assert accuracy == pytest.approx(expected.score(X_test, y_test), abs=0.011)
    assert 0.9 < svm.best_score_ < 1


def test_average_precision_matches_scikit_learn_and_skips_absent_classes():
    labels, decision_values = encode_one_vs_rest(torch.arange(40) % 3 * 2), torch.randn(1, 5, 40)
    expected = np.mean(
        [average_precision_score(labels[k], decision_values[0, k]) for k in (0, 2, 4)]
    )
    assert compute_average_precision(decision_values, labels).item() == pytest.approx(expected)
