import json
import os
import re
import shutil
import sys
from unittest import mock

import pytest
import yaml

from erpn_d2 import report
from erpn_d2.cli import main
from erpn_d2.cli.compare import _build_accuracy_rows
from erpn_d2.comparison import Workload, benchmark, compare, pipeline, plan, profiling, training
from erpn_d2.comparison.results import read_ap_curve
from erpn_d2.config.presets import MODEL_ZOO
from erpn_d2.engine import Observer, Run, load_config
from erpn_d2.utils.files import write_json
from tests.engine.helpers import add_masks_and_keypoints, edit_annotations, edit_file
from tests.helpers import flatten_overrides

MODEL_NAMES = ["erpn", "stock", "stock-light"]
ITERATION_COUNT = 4
TINY_SETTINGS = {
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.NORM": "GN",
    "MODEL.BACKBONE.FREEZE_AT": 5,
    "MODEL.DFPN.IN_FEATURES": ["res2", "res3"],
    "MODEL.FPN.OUT_CHANNELS": 32,
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ERPN.SVM.MAX_SAMPLES": 60,
    "MODEL.ERPN.SVM.SEARCH_SAMPLES": 40,
    "MODEL.ERPN.SVM.BANK_IMAGES": 8,
}
TINY = flatten_overrides(TINY_SETTINGS | {"MODEL.RPN.POST_NMS_TOPK_TEST": 20})


@pytest.fixture(scope="module", autouse=True)
def shorten_benchmark_and_skip_run_reports():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(report, "write_report", lambda path, **_: path.write_text("stub"))
        monkeypatch.setattr(profiling, "_ROUND_SECONDS", 1e-6)
        monkeypatch.setattr(benchmark, "_ROUND_COUNT", 1)
        yield


@pytest.fixture(scope="module")
def comparison(device, tiny_dataset, tmp_path_factory):
    """The directory of a finished comparison, at the default learning rates."""
    directory = tmp_path_factory.mktemp("comparison")
    results = compare(tiny_dataset, directory, TINY, steps=ITERATION_COUNT, device=device)
    assert list(results) == list(read_results(directory)) == MODEL_NAMES
    return directory


@pytest.fixture
def comparison_copy(comparison, tmp_path):
    """Hard links are enough, because files are replaced and never modified in place."""
    skipped_files = shutil.ignore_patterns("comparison.html")
    return shutil.copytree(
        comparison, tmp_path / "copy", ignore=skipped_files, copy_function=os.link
    )


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def write_baseline(path, base="COCO-Detection/retinanet_R_50_FPN_1x.yaml", **model_keys):
    """Write a tiny version of a model zoo config."""
    model = {
        "WEIGHTS": "",
        "BACKBONE": {"FREEZE_AT": 5},
        "PIXEL_STD": [57.0] * 3,
        "RESNETS": {"RES2_OUT_CHANNELS": 8, "WIDTH_PER_GROUP": 2, "STEM_OUT_CHANNELS": 8},
        "FPN": {"OUT_CHANNELS": 8},
        "RETINANET": {"NUM_CONVS": 1},
        "RPN": {"POST_NMS_TOPK_TEST": 10},
        "ROI_HEADS": {"BATCH_SIZE_PER_IMAGE": 8},
        "ROI_BOX_HEAD": {"FC_DIM": 8},
        "ROI_MASK_HEAD": {"CONV_DIM": 8},
    }
    path.write_text(yaml.dump({"_BASE_": str(MODEL_ZOO / base), "MODEL": model | model_keys}))
    return path


def stub_benchmark(monkeypatch, step_seconds=(1, 1, 1)):
    """Replace the benchmark, and the loading of its trained models, by constant measurements."""
    constants = {"peak_memory_bytes": 1, "stage_seconds": {}}
    for task in "inference", "accelerated_inference", "step":
        constants |= {f"{task}_seconds": 1, f"{task}_ratio": [1, 1, 1]}
    measurements = {
        name: constants | {"step_seconds": seconds}
        for name, seconds in zip(MODEL_NAMES, step_seconds, strict=True)
    }
    run_benchmark = mock.Mock(return_value=measurements)
    monkeypatch.setattr(pipeline, "run_benchmark", run_benchmark)
    monkeypatch.setattr(plan.ComparisonPlan, "load_trained_workload", lambda *_: None)
    return run_benchmark


def test_results_contain_run_metrics_and_measurements(comparison):
    results = read_results(comparison)
    for entry in results.values():
        run_results = read_results(comparison / entry["run"])
        assert entry["AP"] == run_results["bbox"]["AP"]
        assert entry["AR@100"] == run_results["proposal_recall"]["AR@100"]
        keys = "inference_seconds", "accelerated_inference_seconds", "step_seconds"
        assert min(entry[key] for key in (*keys, "peak_memory_bytes")) > 0
    difference = results["erpn"]["AR@100"] - results["stock"]["AR@100"]
    assert abs(difference) > 0.01
    assert results["stock"]["erpn_lead"]["AR@100"][0] == pytest.approx(difference, abs=1e-3)


def test_diverged_model_is_named_and_page_agrees_with_results(
    comparison_copy, device, tiny_dataset, monkeypatch
):
    train = training.train

    def diverge_on_stock(data, directory, *arguments, **options):
        if directory.name.startswith("stock") and "light" not in directory.name:
            raise FloatingPointError("The loss is NaN")
        return train(data, directory, *arguments, **options)

    monkeypatch.setattr(training, "train", diverge_on_stock)
    stub_benchmark(monkeypatch).return_value["stock-light"]["inference_ratio"] = [7.7, 7, 8]
    results = compare(tiny_dataset, comparison_copy, TINY, steps=ITERATION_COUNT, device=device)
    assert (results["stock"]["AP"], len(results["stock"]["diverged"])) == (None, 2)
    verdict, html = results["erpn"]["verdict"], (comparison_copy / "comparison.html").read_text()
    assert any(sentence.startswith("stock diverged with") for sentence in verdict)
    assert not any("more accurate" in sentence for sentence in verdict)
    assert all(sentence in html for sentence in verdict) and "7.7&times;" in html
    rows = _build_accuracy_rows(list(results.values()), ["AP"])
    assert rows[-1][2] is None and f"{rows[-1][1]} ({rows[-2][1]})" in html


def test_models_share_input_solver_seed_and_overrides(comparison):
    erpn, *baselines = (load_config(comparison / name / "config.yaml").cfg for name in MODEL_NAMES)
    for cfg in baselines:
        assert (cfg.INPUT, cfg.SOLVER, cfg.SEED) == (erpn.INPUT, erpn.SOLVER, erpn.SEED)
        assert (cfg.MODEL.PROPOSAL_GENERATOR.NAME, cfg.MODEL.ROI_BOX_HEAD.FC_DIM) == ("RPN", 32)


def test_each_model_keeps_learning_rate_with_best_validation_ap(
    comparison_copy, device, tiny_dataset, monkeypatch
):
    learning_rates = 0.001, 0.01  # AdamW and SGD
    if device != "cpu":
        learning_rates = 0.002, 0.02
    aps = {"erpn": (20, 10), "stock": (10, 30), "stock-light": (None, 5)}
    for name, values in aps.items():
        run_names = name, f"{name}-{learning_rates[1]}"
        for run_name, ap in zip(run_names, values, strict=True):
            run = Run.open(comparison_copy / run_name)
            assert run.data.validation_split == "train" and run.validation_ap is not None
            run.validation_ap = ap
            run.save()
            run_results = read_results(comparison_copy / run_name)
            run_results["bbox"]["AP"] = 100 - (ap or 0)
            write_json(comparison_copy / run_name / "results.json", run_results)
    stub_benchmark(monkeypatch)
    results = compare(tiny_dataset, comparison_copy, TINY, steps=ITERATION_COUNT, device=device)
    assert [(entry["AP"], entry["learning_rate"]) for entry in results.values()] == [
        (80, learning_rates[0]),
        (70, learning_rates[1]),
        (95, learning_rates[1]),
    ]


def test_cli_reuses_finished_runs_without_warnings(
    comparison_copy, device, tiny_dataset, monkeypatch, capsys
):
    def read_modification_times():
        return {path: path.stat().st_mtime_ns for path in comparison_copy.glob("*/*")}

    modification_times = read_modification_times()
    stub_benchmark(monkeypatch)
    options = ["--output", comparison_copy, "--steps", ITERATION_COUNT, "--device", device]
    monkeypatch.setattr(
        sys, "argv", ["erpn", "compare", *map(str, [tiny_dataset, *options, *TINY])]
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    output = capsys.readouterr()
    assert "erpn - baseline" in output.out
    assert "--steps" not in output.err  # `train` suggests it for a finished run
    assert read_modification_times() == modification_times


def test_one_stage_baseline_joins_finished_comparison_and_resumes(
    comparison_copy, device, tiny_dataset, tmp_path, monkeypatch, capsys
):
    name, options = "<b>[red]&", {"steps": ITERATION_COUNT, "device": device}
    path = write_baseline(tmp_path / f"{name}.yaml")
    measurements = stub_benchmark(monkeypatch).return_value
    measurements[name] = dict(measurements["stock"])
    # The default learning rates include this one, which therefore trains only the new model.
    learning_rate = 0.01 if device == "cpu" else 0.02
    options["learning_rates"] = [learning_rate]
    entry = compare(tiny_dataset, comparison_copy, TINY, baselines=[path], **options)[name]
    assert entry["AP"] is not None and len(entry["erpn_lead"]["AP"]) == 3
    assert entry["AR@100"] is entry["erpn_lead"]["AR@100"] is None
    html = (comparison_copy / "comparison.html").read_text()
    assert "&lt;b&gt;[red]&amp;" in html and name not in html
    run, erpn_run = (Run.open(comparison_copy / n) for n in (entry["run"], f"erpn-{learning_rate}"))
    cfg, erpn_cfg = run.load_config().cfg, erpn_run.load_config().cfg
    assert (run.data, cfg.SOLVER) == (erpn_run.data, erpn_cfg.SOLVER)
    assert (cfg.MODEL.RETINANET.NUM_CLASSES, cfg.MODEL.FPN.OUT_CHANNELS) == (3, 8)

    modification_time = (run.folder / "model_final.pth").stat().st_mtime_ns
    arguments = [tiny_dataset, "--output", comparison_copy, "--baseline", path, "--resume"]
    arguments += ["--steps", ITERATION_COUNT, "--device", device, "--lr", learning_rate, *TINY]
    monkeypatch.setattr(sys, "argv", ["erpn", "compare", *map(str, arguments)])
    with pytest.raises(SystemExit, match="0"):
        main()
    output = capsys.readouterr().out
    assert name in output and re.search(r"^AR@100 .* -\s*$", output, re.MULTILINE)
    assert (run.folder / "model_final.pth").stat().st_mtime_ns == modification_time

    write_baseline(path, FPN={"OUT_CHANNELS": 16})
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}: .* from another config"):
        compare(tiny_dataset, comparison_copy, TINY, baselines=[path], **options)


def test_benchmark_times_only_the_stages_that_a_baseline_has(tiny_dataset, tmp_path, monkeypatch):
    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    edit_annotations(data, add_masks_and_keypoints)
    paths = [
        write_baseline(tmp_path / "retinanet.yaml"),
        write_baseline(tmp_path / "c4.yaml", "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml"),
    ]
    monkeypatch.setattr(plan, "BASELINE_NAMES", ())
    monkeypatch.setattr("erpn_d2.comparison.workload.measure_peak_memory", lambda *_: 1)
    results = compare(data, tmp_path / "out", TINY, baselines=paths, speed_only=True, device="cpu")
    assert results["retinanet"]["stage_seconds"] == {} and results["retinanet"]["step_seconds"] > 0
    assert list(results["c4"]["stage_seconds"]) == ["trunk", "proposals", "RoI head"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"META_ARCHITECTURE": "SSD"}, "'SSD'.*DETECTRON2_ENV_MODULE"),
        ({"SSD": {"SIZE": 300}}, "MODEL.SSD.*DETECTRON2_ENV_MODULE"),
        ({"WEIGHTS": "missing.pth"}, "missing.pth do not exist"),
        ({"LOAD_PROPOSALS": True}, "LOAD_PROPOSALS must be False"),
        ({"RETINANET": {"BBOX_REG_LOSS_TYPE": "l7"}}, "l7"),  # fails only in a training step
        ({"base": "COCO-Detection/rpn_R_50_FPN_1x.yaml"}, 'must output "instances"'),
    ],
)
def test_bad_baseline_is_named_before_training(tiny_dataset, tmp_path, keys, message):
    path = write_baseline(tmp_path / "bad.yaml", **keys)
    with pytest.raises(ValueError, match=f"^--baseline {re.escape(str(path))}: .*{message}"):
        compare(tiny_dataset, tmp_path / "output", TINY, baselines=[path], device="cpu")
    assert not list(tmp_path.rglob("*.json"))


def test_baseline_weights_trained_on_evaluation_images_are_rejected(
    trained_run, tiny_dataset, tmp_path
):
    def add_training_image(coco):
        train = json.loads((data / "annotations" / "instances_train.json").read_text())
        coco["images"].append(train["images"][0] | {"id": 99, "file_name": "trained.jpg"})
        shutil.copy(data / "train" / train["images"][0]["file_name"], data / "val" / "trained.jpg")

    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    edit_file(data / "annotations" / "instances_val.json", add_training_image)
    path = write_baseline(tmp_path / "current.yaml", WEIGHTS=str(trained_run.folder))
    with pytest.raises(ValueError, match=r"current\.yaml: .* on 1 of the evaluation images"):
        compare(data, tmp_path / "output", TINY, baselines=[path], device="cpu")


def test_resuming_with_other_settings_is_rejected(comparison, device, tiny_dataset):
    with pytest.raises(ValueError, match=r"other settings \(config\)"):
        compare(tiny_dataset, comparison, TINY, steps=ITERATION_COUNT + 1, device=device)


def test_equal_time_runs_scale_iterations_by_step_time(
    comparison_copy, device, tiny_dataset, monkeypatch
):
    learning_rate, observer = 0.0025 if device == "cpu" else 0.005, mock.Mock(Observer)

    def get_iteration_counts(*step_seconds):
        stub_benchmark(monkeypatch, step_seconds)
        results = compare(
            tiny_dataset,
            comparison_copy,
            TINY,
            steps=ITERATION_COUNT,
            learning_rates=[learning_rate],
            equal_time=True,
            device=device,
            observer=observer,
        )
        assert results["stock"]["equal_time"]["learning_rate"] == learning_rate
        return [results[name]["equal_time"]["steps"] for name in MODEL_NAMES[1:]]

    assert get_iteration_counts(1, 4, 2) == [1, 2]
    observer.progress.assert_any_call("Training stock-equal-time", 1, 1, mock.ANY)
    assert "A cross " in (comparison_copy / "comparison.html").read_text()
    assert get_iteration_counts(1, 1, 1) == [1, 2]  # finished runs keep their length


def test_speed_only_trains_nothing_and_marks_report(device, tiny_dataset, tmp_path):
    results = compare(tiny_dataset, tmp_path, TINY, speed_only=True, device=device)
    assert [(entry["trained"], entry["AP"]) for entry in results.values()] == [(False, None)] * 3
    assert "UNTRAINED" in (tmp_path / "comparison.html").read_text()
    assert not list(tmp_path.rglob("*.pth"))


def test_speed_only_raises_topk_limits_on_crowded_dataset(tiny_dataset, tmp_path, monkeypatch):
    def crowd_first_image(coco):
        template = coco["annotations"][0] | {"image_id": 0, "area": 400}
        coco["annotations"] = [
            template | {"id": index + 1, "bbox": [index % 20, index // 20, 20, 20]}
            for index in range(200)
        ]

    data = shutil.copytree(tiny_dataset, tmp_path / "crowded")
    edit_annotations(data, crowd_first_image)
    run_benchmark = stub_benchmark(monkeypatch)
    overrides = flatten_overrides(TINY_SETTINGS)
    compare(data, tmp_path / "output", overrides, speed_only=True, device="cpu")
    workloads, _ = run_benchmark.call_args.args
    assert [w.config.post_nms_topk_test for w in workloads.values()] == [400, 1000, 400]
    for workload in workloads.values():
        assert workload.config.pre_nms_topk_test >= 4000
        assert workload.model.roi_heads.box_predictor.test_topk_per_image == 300


def test_compile_applies_to_baselines(tiny_dataset, tmp_path, compiled_functions, monkeypatch):
    monkeypatch.setattr(Workload, "warmup_call_count", 1)
    monkeypatch.setattr("erpn_d2.comparison.workload.measure_peak_memory", lambda *_: 1)
    compare(tiny_dataset, tmp_path, TINY, speed_only=True, device="cpu", compile=True)
    baseline_functions = {"FPN.forward", "StandardRPNHead.forward"}
    assert compiled_functions == {"predict_padded", "compute_losses", *baseline_functions}


def test_non_empty_output_directory_is_rejected(tiny_dataset, tmp_path):
    (tmp_path / "results.json").write_text("user data")
    with pytest.raises(FileExistsError):
        compare(tiny_dataset, tmp_path, TINY, speed_only=True)


def test_ap_curve_skips_truncated_metrics_record(tmp_path):
    lines = ['{"iteration": 1, "total_loss": 2}', '{"iteration": 4, "bbox/AP": 7}', '{"iterat']
    (tmp_path / "metrics.json").write_text("\n".join(lines))
    assert read_ap_curve(Run(tmp_path, steps=10, training_seconds=20)) == [(10, 7)]
