from pathlib import Path
from unittest import mock

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer

from erpn_d2.checkpoint.weights import load_checkpoint_strict
from tests.helpers import (
    RECOMMENDED,
    assert_same_outputs,
    build_small_model,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)


def save_model(model, output_directory):
    DetectionCheckpointer(model, str(output_directory)).save("model")
    return str(output_directory / "model.pth")


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    model = build_small_model()
    run_training_steps(model, make_synthetic_batches(4))
    return save_model(model, tmp_path_factory.mktemp("checkpoint"))


def test_reloaded_model_gives_same_detections(device, synthetic_dataset, tmp_path):
    model = build_small_model(RECOMMENDED, device, {"DATASETS.TRAIN": ("synthetic_train",)})
    run_training_steps(model, make_synthetic_batches(4))
    reloaded = build_small_model(RECOMMENDED, device)
    DetectionCheckpointer(reloaded).load(save_model(model, tmp_path))
    assert reloaded.proposal_generator.refiner.scorer.fitted
    assert_same_outputs(
        run_inference(model, [make_synthetic_input(50)]),
        run_inference(reloaded, [make_synthetic_input(50)]),
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.ERPN.SVM.MAX_SAMPLES", 100, r"scorer\.vectors.*MODEL\.ERPN\.SVM"),
        ("MODEL.ERPN.SVM.SWARM.PARTICLES", 5, r"fitter\.swarm"),
        ("MODEL.ERPN.REFINER", "AnchorRefiner", "AnchorRefiner"),
        ("MODEL.ERPN.FITTED_ANCHORS.PER_POSITION", 3, r"shapes.*MODEL\.ERPN\.FITTED_ANCHORS"),
        ("MODEL.ANCHOR_GENERATOR.NAME", "InterspersedAnchorGenerator", r"scales.*GENERATOR\.NAME"),
        ("MODEL.RESNETS.DEPTH", 34, "does not match ResNetTrunk"),
    ],
)
def test_mismatched_tensors_raise(checkpoint_path, key, value, message):
    with pytest.raises(ValueError, match=message):
        DetectionCheckpointer(build_small_model(overrides={key: value})).load(checkpoint_path)


def test_mismatched_anchor_scales_raise():
    preset, key = "paper/erpn_a_VGG16", "MODEL.ERPN.SCALED_ANCHORS.REFERENCE_SIZE"
    with pytest.raises(ValueError, match="SCALED_ANCHORS"):
        build_small_model(preset, overrides={key: 300}).load_state_dict(
            build_small_model(preset).state_dict()
        )


def test_newer_format_version_raises(checkpoint_path):
    state_dict = torch.load(checkpoint_path)["model"]
    state_dict["proposal_generator.refiner.format_version"] += 1
    with pytest.raises(ValueError, match="format version 2"):
        build_small_model().load_state_dict(state_dict)


def test_checkpoint_loads_with_svm_disabled_and_reenabled(checkpoint_path, tmp_path):
    without_svm = build_small_model(overrides={"MODEL.ERPN.SVM.ENABLED": False})
    DetectionCheckpointer(without_svm).load(checkpoint_path)
    with_svm = build_small_model()
    DetectionCheckpointer(with_svm).load(save_model(without_svm, tmp_path))
    assert not with_svm.proposal_generator.refiner.scorer.fitted
    assert_same_outputs(
        run_inference(with_svm, [make_synthetic_input(0)]),
        run_inference(without_svm, [make_synthetic_input(0)]),
    )


@pytest.mark.parametrize(
    ("overrides", "missing_key"),
    [
        ({"MODEL.DFPN.NORM": "GN"}, "backbone.levels.res2.1.norm.running_mean"),
        ({"MODEL.DFPN.WIDE_TOP": False}, "backbone.wide.res4.0.weight"),
        ({"MODEL.ERPN.HEAD.NORMALIZE": False}, "proposal_generator.head.conv.norm.weight"),
    ],
)
def test_checkpoint_of_other_architecture_reports_missing_keys(tmp_path, overrides, missing_key):
    path = save_model(build_small_model(overrides=overrides), tmp_path)
    with pytest.raises(ValueError, match=missing_key):
        load_checkpoint_strict(build_small_model(), Path(path))
    checkpointer = DetectionCheckpointer(build_small_model())
    checkpointer.logger = mock.Mock()
    checkpointer.load(path)
    assert missing_key.rpartition(".")[0] in str(checkpointer.logger.warning.call_args_list)
