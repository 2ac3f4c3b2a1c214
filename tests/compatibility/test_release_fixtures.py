"""Files written by the release (commit 6eb10f8) must load, evaluate and resume as they did.

These tests use only the command line and documented names. A failure means that users' existing
files would break, so fix the code and keep the fixtures. See generate_fixtures.py.
"""

import itertools
import json
import shutil
import sys
import time

import numpy as np
import pytest
import torch
import yaml
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data.detection_utils import read_image
from detectron2.modeling import build_model
from detectron2.utils.registry import locate
from torch.optim.optimizer import register_optimizer_step_pre_hook

import erpn_d2
from erpn_d2.cli import main
from erpn_d2.engine import Predictor
from erpn_d2.engine.configs import PRESETS
from tests.compatibility.fixture_format import (
    DATASET_NAME,
    FIXTURE_DIRECTORY,
    compute_digest,
    find_targets,
    get_state_shapes,
    list_validation_images,
    read_json,
    serialize_output,
    unpack_fixture,
)

SCORE_TOLERANCE = 0.001
BOX_TOLERANCE = 0.05  # pixels
METRIC_TOLERANCE = 0.01  # percentage points

COMMANDS = read_json(FIXTURE_DIRECTORY / "commands.json")
FINISHED_RUNS = ["yaml_run", "lazy_run", "refitted_yaml_run", "refitted_lazy_run", "paper_run"]
UNFINISHED_RUNS = ["unfinished_yaml_run", "unfinished_lazy_run"]
COMPARED_MODELS = ["erpn", "stock", "stock-light"]
LAZY_PRESETS = [
    "erpn_R_18",
    "erpn_R_50",
    "erpn_VGG16",
    "erpn_a_VGG16",
    "erpn_b_VGG16",
    "faster_rcnn_VGG16",
]
# What `paper_run` changed in the preset, as far as inference on unresized images depends on it.
PAPER_YAML_OVERRIDES = [
    *("MODEL.DEVICE", "cpu"),
    *("MODEL.ROI_HEADS.NUM_CLASSES", 3),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 20),
    *("TEST.DETECTIONS_PER_IMAGE", 12),
]
PAPER_LAZY_OVERRIDES = [
    "model.roi_heads.num_classes=3",
    "model.proposal_generator.post_nms_topk.1=20",
    "model.roi_heads.box_predictor.test_topk_per_image=12",
]

# Resuming compares the dumped YAML config, which includes all of Detectron2's default keys.
requires_release_keys = pytest.mark.skipif(
    "USE_SIGMOID_CE" in get_cfg().MODEL.ROI_BOX_HEAD,
    reason="the fixtures have the keys of Detectron2 0.6, not those of its main branch",
)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, with the dataset at another path than the fixtures recorded.

    The initial weights are absent, so a command that restarts training fails.
    """
    unpack_fixture(DATASET_NAME, tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for checkpoint in list(tmp_path.rglob("*.pth")):  # up to 170 MB each; pytest retains tmp_path
        checkpoint.unlink()


@pytest.fixture
def run_command(working_directory, monkeypatch):
    """A function that runs `erpn` in this process and returns its exit status."""

    def run_with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["erpn", *arguments])
        try:
            main()
        except SystemExit as exit_request:
            return exit_request.code or 0
        return 0

    return run_with_arguments


@pytest.fixture
def optimizer_states():
    """For each optimizer step, the (parameter, momentum) pairs before it, by parameter index."""
    states = []

    def record_state(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        states.append(
            {
                index: (parameters[index].detach().clone(), state["momentum_buffer"].clone())
                for index, state in optimizer.state_dict()["state"].items()
            }
        )

    with register_optimizer_step_pre_hook(record_state):
        yield states


def assert_outputs_match(outputs, name):
    """Rows may be permuted, as rounding can reorder nearly equal scores."""
    expected_outputs = read_json(FIXTURE_DIRECTORY / "expected" / f"{name}.json")
    for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        for kind, rows in serialize_output(output).items():
            label = f"{name}, image {index}, {kind}"
            actual_rows, expected_rows = np.array(rows), np.array(expected[kind])
            assert actual_rows.shape == expected_rows.shape, label
            tolerances = [*[BOX_TOLERANCE] * 4, SCORE_TOLERANCE, 0][: expected_rows.shape[1]]
            matches = (abs(expected_rows[:, None] - actual_rows) <= tolerances).all(axis=2)
            assert matches.any(axis=1).all() and matches.any(axis=0).all(), (
                f"{label}: expected\n{expected_rows[~matches.any(axis=1)]}\n"
                f"got\n{actual_rows[~matches.any(axis=0)]}"
            )


def assert_predictions_match(run_directory, name, overrides=()):
    predictor = Predictor(run_directory, overrides, device="cpu")
    assert_outputs_match(predictor(list_validation_images(), proposals=True), name)


def assert_evaluation_matches(run_command, working_directory, name):
    options = "--output", "evaluation", "--device", "cpu"
    assert run_command("evaluate", name, DATASET_NAME, *options) == 0
    results = read_json(working_directory / "evaluation" / "results.json")
    for task, expected in read_json(FIXTURE_DIRECTORY / name / "results.json").items():
        actual = {key: results[task][key] for key in expected}
        assert actual == pytest.approx(expected, abs=METRIC_TOLERANCE), task


def hash_files(directory, pattern):
    return {path: compute_digest(path.read_bytes()) for path in directory.glob(pattern)}


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.json").read_text().splitlines()]


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_reproduces_detections_and_metrics(name, working_directory, run_command):
    assert_predictions_match(unpack_fixture(name, working_directory), name)
    assert_evaluation_matches(run_command, working_directory, name)


@requires_release_keys
@pytest.mark.parametrize("name", ["yaml_run", "lazy_run"])
def test_resuming_a_finished_run_does_not_train(
    name, working_directory, run_command, optimizer_states
):
    unpack_fixture(name, working_directory)
    assert run_command(*COMMANDS[name], "--resume") == 0
    assert not optimizer_states


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_unfinished_checkpoint_reproduces_detections(name, working_directory):
    directory = unpack_fixture(name, working_directory)
    (directory / "model_latest.pth").rename(directory / "model_final.pth")
    assert_predictions_match(directory, name)


@requires_release_keys
@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_unfinished_run_resumes_from_its_stored_state(
    name, working_directory, run_command, optimizer_states
):
    directory, command = unpack_fixture(name, working_directory), COMMANDS[name]
    stored = torch.load(directory / "model_latest.pth", weights_only=True)
    stored_metrics = read_metrics(directory)
    step_count = int(command[command.index("--steps") + 1])
    assert read_json(directory / "run.json")["config_digest"]  # an empty digest is not compared

    assert run_command(*command, "--resume") == 0

    assert len(optimizer_states) == step_count - (stored["iteration"] + 1) > 0
    stored_state = stored["trainer"]["optimizer"]["state"]
    assert stored_state and optimizer_states[0].keys() == stored_state.keys()
    for index, (parameter, momentum) in optimizer_states[0].items():
        assert torch.equal(momentum, stored_state[index]["momentum_buffer"]), index
        assert any(torch.equal(parameter, tensor) for tensor in stored["model"].values()), index
    final = torch.load(directory / "model_final.pth", weights_only=True)
    assert final["iteration"] + 1 == read_json(directory / "run.json")["steps"] == step_count
    metrics = read_metrics(directory)
    assert metrics[: len(stored_metrics)] == stored_metrics
    assert metrics[-1]["iteration"] >= step_count - 1
    assert read_json(directory / "results.json")["bbox"]["AP"] > 0


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_resuming_with_another_preset_is_rejected(name, working_directory, run_command):
    directory = unpack_fixture(name, working_directory)
    command = [argument.replace("erpn_R_18", "erpn_R_50") for argument in COMMANDS[name]]
    assert run_command(*command, "--resume") != 0
    assert not (directory / "model_final.pth").exists()


def build_yaml_paper_model():
    cfg = get_cfg()
    erpn_d2.add_erpn_config(cfg)
    cfg.merge_from_file(str(PRESETS / "paper" / "erpn_VGG16.yaml"))
    cfg.merge_from_list(PAPER_YAML_OVERRIDES)
    return build_model(cfg)


def build_lazy_paper_model():
    cfg = LazyConfig.load(str(PRESETS / "paper" / "erpn_VGG16.py"))
    return instantiate(LazyConfig.apply_overrides(cfg, PAPER_LAZY_OVERRIDES).model)


@pytest.mark.parametrize("build_paper_model", [build_yaml_paper_model, build_lazy_paper_model])
def test_paper_checkpoint_loads_into_the_shipped_preset(build_paper_model, working_directory):
    checkpoint = unpack_fixture("paper_run", working_directory) / "model_final.pth"
    model = build_paper_model().eval()
    model.load_state_dict(torch.load(checkpoint, weights_only=True)["model"], strict=True)
    images = [read_image(str(path), "RGB") for path in list_validation_images()]
    with torch.no_grad():
        outputs = [model([{"image": torch.tensor(image).permute(2, 0, 1)}])[0] for image in images]
    assert_outputs_match(outputs, "paper_run")


def test_stored_lazy_paper_config_loads_without_trust(working_directory):
    directory = unpack_fixture("paper_run", working_directory)
    shutil.copy(FIXTURE_DIRECTORY / "lazy_presets" / "erpn_VGG16.yaml", directory / "config.yaml")
    input_size = "dataloader.test.mapper.augmentations.0.short_edge_length=96"
    assert_predictions_match(directory, "paper_run", [*PAPER_LAZY_OVERRIDES, input_size])


@pytest.mark.parametrize("model_name", COMPARED_MODELS)
def test_compared_run_reproduces_detections_and_metrics(model_name, working_directory, run_command):
    name = f"comparison/{model_name}"
    assert_predictions_match(unpack_fixture(name, working_directory), name)
    assert_evaluation_matches(run_command, working_directory, name)


def unpack_comparison(working_directory):
    """request.json is compared at resume, so a user who moved the dataset must edit "data"."""
    directory = unpack_fixture("comparison", working_directory)
    request = read_json(directory / "request.json")
    request["data"] = str(working_directory / DATASET_NAME)
    (directory / "request.json").write_text(json.dumps(request))
    return directory


@requires_release_keys
def test_comparison_resumes_without_retraining(working_directory, run_command, monkeypatch):
    directory = unpack_comparison(working_directory)
    expected_results = read_json(directory / "results.json")
    (directory / "results.json").unlink()
    (directory / "comparison.html").unlink()
    run_digests = hash_files(directory, "*/*")
    # The speed benchmark repeats each step for a fixed duration, over 20 s in total. With a clock
    # that advances by 1 s per call, each round runs one repetition.
    monkeypatch.setattr(time, "perf_counter", itertools.count(time.perf_counter()).__next__)

    assert run_command(*COMMANDS["comparison"]) == 0

    assert hash_files(directory, "*/*") == run_digests
    assert (directory / "comparison.html").stat().st_size > 0
    results = read_json(directory / "results.json")
    assert list(results) == COMPARED_MODELS
    for name, expected in expected_results.items():
        assert results[name].keys() >= expected.keys()
        for key in "AP", "AP50", "AR@100", "AP_by_class", "run", "steps", "training_seconds":
            assert results[name][key] == expected[key], (name, key)
        for key, (difference, *_) in expected.get("erpn_lead", {}).items():  # from matches.npz
            actual = results[name]["erpn_lead"][key][0]
            assert actual == pytest.approx(difference, abs=METRIC_TOLERANCE), (name, key)


def test_resuming_a_comparison_with_other_settings_is_rejected(working_directory, run_command):
    unpack_comparison(working_directory)
    assert run_command(*COMMANDS["comparison"], "MODEL.RPN.NMS_THRESH", "0.6") != 0


def test_every_stored_lazy_target_resolves():
    targets = read_json(FIXTURE_DIRECTORY / "lazy_targets.json")
    configs = [yaml.safe_load(path.read_text()) for path in FIXTURE_DIRECTORY.rglob("*.yaml")]
    assert find_targets(configs) == set(targets)
    unresolved = []
    for target in targets:
        try:
            assert callable(locate(target)), target
        except ImportError:
            unresolved.append(target)
    assert not unresolved


@pytest.mark.parametrize("preset", LAZY_PRESETS)
def test_stored_lazy_preset_builds_the_same_state_dict(preset):
    path = FIXTURE_DIRECTORY / "lazy_presets" / f"{preset}.yaml"
    cfg = LazyConfig.load(str(path))
    with torch.device("meta"):
        model = instantiate(cfg.model)
    assert get_state_shapes(model) == read_json(path.with_suffix(".shapes.json"))
