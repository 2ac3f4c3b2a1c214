import errno
import json
import math
import os
import shutil
import signal
import sys

import pytest
import torch

from erpn_d2.engine import Predictor, Run, evaluate, train, training
from erpn_d2.utils import files
from tests.engine.helpers import (
    TINY_ERPN_OVERRIDES,
    TINY_LAZY_OVERRIDES,
    TINY_OVERRIDES,
    IterationCallback,
    RecordingObserver,
    add_masks_and_keypoints,
    copy_run,
    copy_with_class_names,
    edit_annotations,
    load_metrics,
    load_weights,
    read_directory_contents,
    run_python,
    train_tiny_run,
)
from tests.helpers import flatten_overrides


def assert_same_weights(first, second):
    torch.testing.assert_close(load_weights(first), load_weights(second), atol=0, rtol=0)


def raise_runtime_error():
    raise RuntimeError("killed")


def test_run_records_classes_splits_and_results(trained_run):
    assert (trained_run.classes, trained_run.category_ids) == (
        ["disc", "square", "triangle"],
        [1, 2, 3],
    )
    assert (trained_run.steps, trained_run.data.train, trained_run.data.test) == (4, "train", "val")
    assert trained_run.training_seconds > 0
    assert trained_run.results["proposal_recall"]["AR@100"] > 0
    assert trained_run.results["bbox"]["APl"] is None  # no large objects, and JSON has no NaN
    assert "AP by class" in (trained_run.folder / "report.html").read_text()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_and_resume_is_exact(
    trained_run, tiny_dataset, tmp_path, signal_number
):
    with pytest.raises(KeyboardInterrupt, match="after 2 iterations"):
        train_tiny_run(
            tiny_dataset,
            tmp_path,
            observer=IterationCallback(2, lambda: signal.raise_signal(signal_number)),
        )
    with pytest.raises(FileNotFoundError, match=r"no trained weights.*--resume"):
        evaluate(tmp_path)
    seconds = Run.open(tmp_path).training_seconds
    resumed = train(tiny_dataset, tmp_path, resume=True)
    assert_same_weights(tmp_path, trained_run.folder)
    assert resumed.training_seconds > seconds > 0
    assert not (tmp_path / "model_latest.pth").exists()


def test_full_disk_preserves_last_checkpoint(trained_run, tiny_dataset, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        if os.fstat(descriptor).st_size > 10**6:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    period = {"SOLVER.CHECKPOINT_PERIOD": 1}
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"model_latest.pth: No space"),
    ):
        fill_disk = IterationCallback(3, lambda: patch.setattr(files.os, "fsync", raise_disk_full))
        train_tiny_run(tiny_dataset, tmp_path, period, observer=fill_disk)
    assert torch.load(tmp_path / "model_latest.pth")["iteration"] == 1
    assert not list(tmp_path.glob(".*"))
    train_tiny_run(tiny_dataset, tmp_path, period, resume=True)
    assert_same_weights(tmp_path, trained_run.folder)
    assert [record["iteration"] for record in load_metrics(tmp_path)] == [0, 1, 2, 3]


def test_resume_with_larger_max_iter_rescales_milestones(trained_run, tiny_dataset, tmp_path):
    directory = copy_run(trained_run, tmp_path)
    assert train(tiny_dataset, directory, ["SOLVER.MAX_ITER", 8], resume=True).steps == 8
    learning_rates = [record["lr"] for record in load_metrics(directory)]
    assert learning_rates[3:] == pytest.approx([0.0002, 0.002, 0.002, 0.0002, 0.0002])


def test_finished_run_is_not_modified_by_rejected_resume(trained_run, tiny_dataset, tmp_path):
    directory = copy_run(trained_run, tmp_path)
    expected_contents = read_directory_contents(directory)
    with pytest.raises(FileExistsError, match="--resume"):
        train_tiny_run(tiny_dataset, directory)
    for options, message in [
        ({"steps": 2}, "has finished 4 iterations"),
        ({"overrides": {"SOLVER.BASE_LR": 0.5}}, "has finished 4 iterations"),
        ({"steps": 8, "overrides": {"MODEL.ROI_BOX_HEAD.FC_DIM": 8}}, "does not match"),
        ({"steps": 8, "config": "erpn_R_50.yaml"}, "another config"),
        ({"steps": 8, "split": "train"}, "other splits"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_tiny_run(tiny_dataset, directory, resume=True, **options)
    with pytest.raises(ValueError, match=r"disc.*ring"):
        train_tiny_run(
            copy_with_class_names(tiny_dataset, tmp_path), directory, resume=True, steps=8
        )
    assert train_tiny_run(tiny_dataset, directory, resume=True).results == trained_run.results
    assert read_directory_contents(directory) == expected_contents


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MODEL.ROI_HEADS.NUM_CLASSES": 80}, "is 80, but the dataset has 3"),
        ({"SOLVER.BASE_RL": 0.1}, "Did you mean SOLVER.BASE_LR"),
        ({"INPUT.FORMAT": "L"}, "INPUT.FORMAT must be one of RGB"),
        ({"SOLVER.MAX_ITER": 9}, "conflicts with"),
        ({"SOLVER.WARMUP_ITERS": 9}, r"\(9 iterations\) must be less than SOLVER.MAX_ITER \(4\)"),
        ({"OUTPUT_DIR": "elsewhere"}, "--output"),
        ({"MODEL.WEIGHTS": "absent.pth"}, "absent.pth"),
        ({"MODEL.MASK_ON": True}, "segmentation., but an annotation of .*jpg has none"),
        ({"MODEL.BACKBONE.NAME": "DFNP"}, "DFNP"),
    ],
)
def test_invalid_override_raises_before_writing(tiny_dataset, tmp_path, overrides, message):
    with pytest.raises((ValueError, OSError), match=message):
        train_tiny_run(tiny_dataset, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_failure_before_first_checkpoint_removes_run_files(tiny_dataset, tmp_path):
    with pytest.raises(RuntimeError, match="killed"):
        train_tiny_run(tiny_dataset, tmp_path, observer=IterationCallback(1, raise_runtime_error))
    assert not list(tmp_path.iterdir())


def test_single_split_is_held_out_without_modifying_dataset(tiny_dataset, tmp_path):
    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    (data / "annotations" / "instances_val.json").unlink()
    expected_contents = read_directory_contents(data)
    with pytest.raises(ValueError, match="inside the dataset"):
        train_tiny_run(data, data / "run")
    run = train_tiny_run(data, tmp_path / "run", steps=1)
    assert read_directory_contents(data) == expected_contents
    assert (run.data.test, len(run.data.held_out)) == (None, 1)

    moved = data.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="no longer at"):
        evaluate(run.folder)
    evaluate(run.folder, moved, output=tmp_path / "evaluation", device="cpu")
    assert json.loads((tmp_path / "evaluation" / "results.json").read_text()) == run.results

    def shift_boxes(coco):
        for annotation in coco["annotations"]:
            annotation["bbox"][0] += 2

    edit_annotations(moved, shift_boxes)
    evaluate(run.folder, moved, device="cpu", observer=(observer := RecordingObserver()))
    assert observer.summary["Evaluation set"] == "1 image of the held-out set"


@pytest.mark.parametrize("has_same_classes", [True, False])
def test_fine_tuning_keeps_class_layers_only_for_same_classes(
    trained_run, tiny_dataset, tmp_path, has_same_classes
):
    data = tiny_dataset if has_same_classes else copy_with_class_names(tiny_dataset, tmp_path)
    no_update = {"MODEL.WEIGHTS": trained_run.folder, "SOLVER.BASE_LR": 1e-20, "SEED": 5}
    tuned, source = (
        load_weights(train_tiny_run(data, tmp_path / "run", no_update, steps=1).folder),
        load_weights(trained_run.folder),
    )
    unchanged_keys = {key for key in source if torch.allclose(source[key], tuned[key])}
    assert {
        "roi_heads.box_head.fc1.weight",
        "roi_heads.box_predictor.bbox_pred.weight",
    } <= unchanged_keys
    assert ("roi_heads.box_predictor.cls_score.weight" in unchanged_keys) == has_same_classes


def test_mixed_precision_and_periodic_evaluation(tiny_dataset, tmp_path, device, monkeypatch):
    dtypes, build_trainer = [], training.Trainer

    def record_dtypes(config, model, checkpoint):
        layer = model.roi_heads.box_predictor.cls_score
        layer.register_forward_hook(lambda _, __, scores: dtypes.append(scores.dtype))
        return build_trainer(config, model, checkpoint)

    monkeypatch.setattr(training, "Trainer", record_dtypes)
    overrides = {"SOLVER.AMP.ENABLED": True, "TEST.EVAL_PERIOD": 1}
    train_tiny_run(tiny_dataset, tmp_path, overrides, steps=1, device=device)
    train(tiny_dataset, tmp_path, steps=3, resume=True)
    assert dtypes[0] == (torch.bfloat16 if device == "cpu" else torch.float16)
    assert all(math.isfinite(record["total_loss"]) for record in load_metrics(tmp_path))
    assert "bbox/AP" in load_metrics(tmp_path)[1]


def test_lazy_run_resumes_and_loads_from_dumped_yaml(tiny_dataset, tmp_path, device):
    train(
        tiny_dataset, tmp_path, TINY_LAZY_OVERRIDES, config="erpn_R_18.py", steps=1, device=device
    )
    run = train(tiny_dataset, tmp_path, ["train.max_iter=2"], resume=True)
    assert run.steps == 2
    recall = evaluate(tmp_path, device=device)["proposal_recall"]["AR@100"]
    assert recall == pytest.approx(run.results["proposal_recall"]["AR@100"])
    assert len(Predictor(tmp_path, device=device)(tiny_dataset / "val" / "0000.jpg")["instances"])


TINY_FPN_OVERRIDES = TINY_OVERRIDES | {
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
}


@pytest.mark.parametrize(
    ("config", "overrides", "tasks"),
    [
        (
            "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
            TINY_FPN_OVERRIDES | {"MODEL.KEYPOINT_ON": True},
            {"bbox", "segm", "keypoints", "proposal_recall"},
        ),
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", TINY_FPN_OVERRIDES, {"bbox"}),
        (
            None,
            TINY_ERPN_OVERRIDES | {"MODEL.META_ARCHITECTURE": "ProposalNetwork"},
            {"proposal_recall"},
        ),
    ],
    ids=["masks and keypoints", "one stage", "proposals"],
)
def test_other_meta_architectures_train_and_predict(
    tiny_dataset, tmp_path, device, config, overrides, tasks
):
    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    edit_annotations(data, add_masks_and_keypoints)
    run = train(
        data, tmp_path / "run", flatten_overrides(overrides), config=config, steps=1, device=device
    )
    analyses = {"error_analysis", "miss_rate"} if "bbox" in tasks else set()
    assert set(run.results) == tasks | analyses
    predictor = Predictor(run.folder, device=device)
    assert set(predictor(data / "val" / "0000.jpg")) == {"instances" if config else "proposals"}
    conv_weights = [p for p in predictor.model.backbone.parameters() if p.ndim == 4]
    assert all(p.is_contiguous(memory_format=torch.channels_last) for p in conv_weights)


def test_torchrun_trains_on_all_ranks_and_matches_single_process_evaluation(
    tiny_dataset, tmp_path, device
):
    process_count = 2 if device == "cpu" else torch.cuda.device_count()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["-m", "erpn_d2", "train", tiny_dataset, "--output", tmp_path, "--device", device]
    schedule = {"SOLVER.IMS_PER_BATCH": 2 * process_count, "SOLVER.MAX_ITER": 2}
    overrides = flatten_overrides(TINY_ERPN_OVERRIDES | schedule | {"MODEL.DFPN.IN_FEATURES": []})
    result = run_python(*launcher, "--nproc-per-node", process_count, *command, *overrides)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("Box AP50") == 1
    assert load_weights(tmp_path)["proposal_generator.refiner.fitter.bank.images_seen"] == 4
    single_process, distributed = evaluate(tmp_path, device=device), Run.open(tmp_path).results
    for task, key in ("bbox", "AP"), ("proposal_recall", "AR@100"):
        assert single_process[task][key] == pytest.approx(distributed[task][key], abs=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers are not forked")
def test_loader_workers_do_not_rerun_main_script(tiny_dataset, tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, sys\n"
        "multiprocessing.set_start_method('forkserver', force=True)  # Python 3.14's default\n"
        "print('started')\n"
        "from tests.engine.helpers import train_tiny_run\n"
        "train_tiny_run(*sys.argv[1:], {'DATALOADER.NUM_WORKERS': 1}, steps=1)\n"
    )
    result = run_python(tmp_path / "script.py", tiny_dataset, tmp_path / "run")
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("started") == 1
