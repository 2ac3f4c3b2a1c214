"""Run directories that were moved, corrupted or written by Detectron2's own tools."""

import shutil

import pytest
import torch
from detectron2.engine import DefaultTrainer

from erpn_d2.engine import Predictor, Run, evaluate, train
from tests.engine.helpers import (
    copy_run,
    copy_with_class_names,
    edit_file,
    load_weights,
    read_directory_contents,
)
from tests.helpers import build_small_config


def test_moved_run_evaluates_identically_and_is_not_modified(trained_run, tmp_path):
    directory = copy_run(trained_run, tmp_path)
    other_machine = {"DEVICE": "cuda:7", "NEWER_KEY": 1}
    edit_file(directory / "config.yaml", lambda cfg: cfg["MODEL"].update(other_machine))
    expected_contents = read_directory_contents(directory)
    recall = evaluate(directory, device="cpu")["proposal_recall"]
    assert recall["AR@100"] == trained_run.results["proposal_recall"]["AR@100"] > 0
    assert read_directory_contents(directory) == expected_contents


def test_directory_without_run_record_opens(trained_run, tiny_dataset, tmp_path):
    for name in "config.yaml", "model_final.pth":
        shutil.copy(trained_run.folder / name, tmp_path)
    edit_file(tmp_path / "config.yaml", lambda cfg: cfg["DATASETS"].update(TRAIN=["unregistered"]))
    assert Predictor(tmp_path).classes == ["0", "1", "2"]
    recall = evaluate(tmp_path, tiny_dataset, device="cpu")["proposal_recall"]
    assert recall["AR@100"] == trained_run.results["proposal_recall"]["AR@100"] > 0
    with pytest.raises(ValueError, match="does not record its dataset"):
        evaluate(tmp_path)
    with pytest.raises(ValueError, match="different number of classes"):
        Predictor(tmp_path, ["MODEL.ROI_HEADS.NUM_CLASSES", 5])


def test_default_trainer_run_resumes(synthetic_dataset, tmp_path):
    overrides = {
        "DATASETS.TRAIN": ("synthetic_train",),
        "DATASETS.TEST": (),
        "SOLVER.MAX_ITER": 2,
        "SOLVER.WARMUP_ITERS": 1,
        "OUTPUT_DIR": str(tmp_path),
    }
    cfg = build_small_config(overrides=overrides)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    DefaultTrainer(cfg).train()
    assert train(synthetic_dataset, tmp_path, steps=3, resume=True).steps == 3
    assert load_weights(tmp_path)["proposal_generator.refiner.fitter.bank.images_seen"] == 6


def test_class_mismatch_raises_unless_proposals_only(trained_run, tiny_dataset, tmp_path):
    names = "ring", "square", "triangle"
    data = copy_with_class_names(tiny_dataset, tmp_path, names)
    with pytest.raises(ValueError, match=f"disc, square, triangle.*{', '.join(names)}"):
        evaluate(trained_run.folder, data)
    assert list(evaluate(trained_run.folder, data, proposals_only=True)) == ["proposal_recall"]


def test_incomplete_truncated_or_missing_weights_raise(trained_run, tmp_path):
    directory, state = copy_run(trained_run, tmp_path), load_weights(trained_run.folder)
    path = directory / "model_final.pth"
    torch.save({"model": {k: v for k, v in state.items() if "roi_heads" not in k}}, path)
    with pytest.raises(ValueError, match=r"is missing .* such as roi_heads"):
        evaluate(directory)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"model_final.pth: it is corrupt"):
        evaluate(directory)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="no trained weights"):
        evaluate(directory)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 99}, "format version 99.*Upgrade"),
        ({"format_version": "1"}, "run.json is corrupt.*format_version"),
        ({"classes": ["a"], "category_ids": [1], "thresholds": None}, "lists 1 classes"),
        ({"classes": ["a"]}, "run.json is corrupt.*differ in length"),
        ({"classes": 3}, "run.json is corrupt.*classes"),
        ({"steps": "many"}, "run.json is corrupt.*steps"),
    ],
)
def test_invalid_run_record_error_names_cause(trained_run, tmp_path, fields, message):
    directory = copy_run(trained_run, tmp_path)
    edit_file(directory / "run.json", lambda record: record.update(fields))
    with pytest.raises(ValueError, match=message):
        Predictor(directory)


def test_run_record_round_trips_undecodable_file_names(trained_run, tmp_path):
    run = Run.open(copy_run(trained_run, tmp_path))
    run.data.path, run.data.held_out = "caf\udce9", ["\udcff.jpg"]
    run.save()
    assert Run.open(run.folder) == run
