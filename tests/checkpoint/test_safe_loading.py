"""Opening an untrusted run directory must not execute code from it."""

import os
import pickle

import numpy as np
import pytest
import torch

from erpn_d2.checkpoint.safe_loading import check_pickle
from erpn_d2.config.loading import load_config
from erpn_d2.engine import Predictor, evaluate, train
from tests.engine.helpers import copy_run, edit_file, train_tiny_run


class MkdirPayload:
    """Unpickling it creates a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def sentinel_path(tmp_path):
    """The directory that a payload would create. The test fails if it exists afterwards."""
    yield tmp_path / "sentinel"
    assert not (tmp_path / "sentinel").exists()


@pytest.fixture
def write_lazy_run(tmp_path):
    """A function that writes a run directory whose lazy config has the given backbone."""

    def write_with_backbone(backbone):
        (tmp_path / "config.yaml").write_text(load_config("erpn_R_18.py").dump())
        (tmp_path / "model_final.pth").touch()
        edit_file(tmp_path / "config.yaml", lambda cfg: cfg["model"].update(backbone=backbone))
        return tmp_path

    return write_with_backbone


def test_code_in_weights_is_not_executed(trained_run, tiny_dataset, tmp_path, sentinel_path):
    directory = copy_run(trained_run, tmp_path)
    torch.save({"model": MkdirPayload(sentinel_path)}, directory / "model_final.pth")
    (tmp_path / "weights.pkl").write_bytes(pickle.dumps(MkdirPayload(sentinel_path)))
    with pytest.raises(ValueError, match="more than tensors"):
        Predictor(directory)
    with pytest.raises(ValueError, match="more than tensors"):
        train(tiny_dataset, directory, resume=True)
    for weights in directory, tmp_path / "weights.pkl":
        with pytest.raises(ValueError, match=r"more than tensors|plain arrays"):
            train_tiny_run(tiny_dataset, tmp_path / "new", {"MODEL.WEIGHTS": weights})


def test_code_in_proposal_file_is_not_executed(trained_run, tmp_path, sentinel_path):
    path = tmp_path / "proposals.pkl"
    path.write_bytes(pickle.dumps(MkdirPayload(sentinel_path)))
    overrides = ["MODEL.LOAD_PROPOSALS", True, "DATASETS.PROPOSAL_FILES_TEST", (str(path),)]
    with pytest.raises(ValueError, match="plain arrays"):
        evaluate(trained_run.folder, overrides=overrides)
    check_pickle(trained_run.folder / "box_proposals.pkl")
    path.write_bytes(pickle.dumps({"model": {"w": np.ones(3)}}, protocol=2))  # as in the model zoo
    check_pickle(path)


def test_code_in_yaml_is_not_executed(tmp_path, sentinel_path):
    payload = f"SEED: !!python/object/apply:os.mkdir ['{sentinel_path}']"
    (tmp_path / "config.yaml").write_text(payload)
    with pytest.raises(ValueError, match="not plain YAML"):
        Predictor(tmp_path)
    (tmp_path / "user.yaml").write_text("_BASE_: config.yaml")
    with pytest.raises(ValueError, match="not plain YAML"):
        load_config(tmp_path / "user.yaml")


@pytest.mark.parametrize(
    "target",
    ["os.mkdir", "detectron2.utils.env.os.mkdir", "${.name}", {"_target_": "pydoc.locate"}],
)
def test_target_outside_allowlist_is_rejected(write_lazy_run, sentinel_path, target):
    arguments = {"path": str(sentinel_path), "name": "os.mkdir", "out_channels": 8}
    with pytest.raises(ValueError, match=r"would call.*--trust"):
        Predictor(write_lazy_run({"_target_": target, **arguments}))


def test_trust_allows_any_target(write_lazy_run, tmp_path):
    directory = write_lazy_run({"_target_": "os.mkdir", "path": str(tmp_path / "created")})
    with pytest.raises(FileExistsError):  # derived values build the backbone a second time
        Predictor(directory, trust=True)
    assert (tmp_path / "created").exists()


def test_resolver_is_rejected(write_lazy_run):
    with pytest.raises(ValueError, match="may only refer to another key"):
        Predictor(write_lazy_run("${oc.env:HOME}"))


def test_oversized_config_is_rejected(tmp_path):
    aliases = [f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]" for i in range(40)]
    (tmp_path / "config.yaml").write_text("\n".join(["k0: &k0 [1]", *aliases]))
    with pytest.raises(ValueError, match="expands to more than"):
        Predictor(tmp_path)
    (tmp_path / "config.yaml").write_text("#" * 2**21)
    with pytest.raises(ValueError, match="larger than"):
        Predictor(tmp_path)
