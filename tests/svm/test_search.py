import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.svm import SVC

from erpn_d2.svm import GridSearch, ParticleSwarm
from erpn_d2.svm.cross_validation import CrossValidation
from erpn_d2.svm.scoring import compute_accuracy


def make_peaked_fitness(C, gamma):
    return lambda pairs: -(pairs / pairs.new_tensor([C, gamma])).log().square().sum(dim=1)


def make_generator(device="cpu"):
    return torch.Generator(device).manual_seed(0)


def build_cross_validation(X, y, groups=None, device="cpu"):
    X, labels = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device).long()
    return CrossValidation(
        X,
        labels,
        groups,
        compute_score=compute_accuracy,
        fold_count=10,
        max_samples=500,
        generator=make_generator(device),
    )


def test_swarm_converges_to_maximum(device):
    result = ParticleSwarm(steps=40)(make_peaked_fitness(50, 0.02), make_generator(device), None, 1)
    assert result.parameters[0].tolist() == pytest.approx([50, 0.02], rel=0.1)


def test_swarm_stays_within_bounds():
    result = ParticleSwarm(steps=20)(make_peaked_fitness(1e9, 1e-9), make_generator(), None, 1)
    assert result.parameters[0].tolist() == pytest.approx([35000, 0.0001], rel=1e-4)


def test_zero_iteration_fraction_only_reranks_initial_parameters():
    initial_parameters = ParticleSwarm()(
        make_peaked_fitness(1, 1), make_generator(), None, 1
    ).parameters
    result = ParticleSwarm()(
        make_peaked_fitness(1000, 0.001), make_generator(), initial_parameters, 0
    )
    torch.testing.assert_close(
        result.parameters.sort(dim=0).values, initial_parameters.sort(dim=0).values
    )
    torch.testing.assert_close(
        result.fitness[0], make_peaked_fitness(1000, 0.001)(initial_parameters).max()
    )


def test_grid_search_selects_nearest_point(device):
    search = GridSearch(points=3, c_range=(1, 100), gamma_range=(0.01, 1))
    best = search(make_peaked_fitness(12, 0.9), make_generator(device), None, 1).parameters[0]
    assert best.tolist() == pytest.approx([10, 1], rel=1e-4)


def test_fitness_matches_scikit_learn_on_same_folds(device):
    X, y = make_moons(200, noise=0.35, random_state=0)
    groups = np.arange(200) % 10
    pairs = [(0.1, 0.1), (1.0, 1.0), (10.0, 0.3), (5.0, 30.0), (1000.0, 0.001)]
    compute_fitness = build_cross_validation(X, y, torch.tensor(groups, device=device), device)
    expected = [
        (cross_val_predict(SVC(C=C, gamma=gamma), X, y, cv=PredefinedSplit(groups)) == y).mean()
        for C, gamma in pairs
    ]
    fitness = compute_fitness(torch.tensor(pairs, device=device))
    assert fitness.tolist() == pytest.approx(expected, abs=0.011)


def test_groups_prevent_leakage_between_duplicate_samples():
    X, y = torch.randn(100, 5).repeat(3, 1), (torch.arange(100) % 2).repeat(3)
    overfitting_parameters = torch.tensor([[1000.0, 10.0]])
    assert build_cross_validation(X, y)(overfitting_parameters) > 0.95
    assert (
        build_cross_validation(X, y, torch.arange(100).repeat(3) // 2)(overfitting_parameters)
        < 0.65
    )
