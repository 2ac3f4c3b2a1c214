import pytest

from projects.benchmarks.cpu_kernels import _PATCHES, run_with_patches
from tests.helpers import build_small_model, make_synthetic_batches, run_training_steps


@pytest.mark.parametrize("name", _PATCHES)
def test_patch_targets_exist_and_model_trains(name):
    model = build_small_model()
    run_with_patches(lambda: run_training_steps(model, make_synthetic_batches(1)), _PATCHES[name])
