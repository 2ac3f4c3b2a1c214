import dataclasses
import os

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_pascal_voc
from detectron2.evaluation import COCOEvaluator

import erpn_d2
from erpn_d2.d2_compat import replace_builtin_voc_loader
from erpn_d2.data.formats.voc import load_builtin_voc_split
from erpn_d2.evaluation import precision_recall
from erpn_d2.evaluation.bootstrap import Bootstrap, Matches
from tests.evaluation.samples import (
    evaluate_outputs,
    make_noisy_outputs,
    make_output,
    make_random_annotations,
    record_outputs,
    register_coco_dataset,
    register_random_dataset,
)
from tests.helpers import format_voc_object, write_voc

CLASS_NAMES = ["a", "b", "c"]


def compute_expected_metrics(dataset, outputs):
    results = evaluate_outputs(erpn_d2.build_evaluator(dataset), dataset, outputs)
    return {**results["bbox"], **results["proposal_recall"]}


def assert_metrics_equal_evaluators(dataset, outputs, tolerance=1e-4):
    expected = compute_expected_metrics(dataset, outputs)
    matches = record_outputs(dataset, outputs).matches
    metrics = {name: values[0] for name, values in matches.compute_metrics().items()}
    assert list(metrics) == ["AP", "AP50", "AR@10", "AR@100"]
    assert metrics == pytest.approx({name: expected[name] for name in metrics}, abs=tolerance)
    assert 0 < metrics["AP"] < 100
    return matches, expected


def write_random_voc(directory):
    rng = np.random.default_rng(0)
    xml_by_image = {
        f"{i:03}": "".join(
            format_voc_object(CLASS_NAMES[class_index], (x, y, x + w, y + h), difficult)
            for class_index, (x, y, w, h), difficult in make_random_annotations(
                rng, 3, ignored_fraction=0.3
            )
        )
        for i in range(20)
    }
    write_voc(directory, xml_by_image, {"test": list(xml_by_image)})


@pytest.mark.parametrize("seed", range(4))
def test_metrics_and_precision_curves_equal_evaluators(dataset_name, tmp_path, seed):
    dataset = register_random_dataset(
        dataset_name, tmp_path, CLASS_NAMES, image_count=20, seed=seed
    )
    matches, expected = assert_metrics_equal_evaluators(dataset, make_noisy_outputs(dataset, seed))
    assert matches.ignored.any()
    # Both sides above share their matching code, so also compare with pycocotools.
    coco_evaluator = COCOEvaluator(dataset, use_fast_impl=False)
    outputs = make_noisy_outputs(dataset, seed, keys=["instances"])
    coco_ap = evaluate_outputs(coco_evaluator, dataset, outputs)["bbox"]["AP"]
    assert matches.compute_metrics()["AP"][0] == pytest.approx(coco_ap, abs=1e-4)
    class_ap = [expected[f"AP-{name}"] for name in CLASS_NAMES]
    assert matches.compute_precision().mean(axis=(1, 2)) == pytest.approx(class_ap, abs=1e-4)


def test_negative_area_detections_are_ignored(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, CLASS_NAMES)
    outputs = make_noisy_outputs(dataset)
    for output in outputs:
        output["instances"].pred_boxes.tensor[::3, 2] = 0
    matches, _ = assert_metrics_equal_evaluators(dataset, outputs)
    assert matches.ignored.all(axis=1).mean() >= 1 / 3


def test_difficult_boxes_in_voc_directory(dataset_name, tmp_path):
    write_random_voc(tmp_path)
    dataset = erpn_d2.register_dataset(dataset_name, tmp_path)["test"]
    # Half-size detections are inside their ground-truth box, but below the IoU threshold.
    outputs = make_noisy_outputs(dataset, max_copies=5)
    for output in outputs:
        boxes = output["instances"].pred_boxes.tensor
        boxes[::3, 2:] = (boxes[::3, :2] + boxes[::3, 2:]) / 2
    assert assert_metrics_equal_evaluators(dataset, outputs)[0].ignored.any()


@pytest.mark.parametrize("year", [2007, 2012])
def test_voc_protocol_equals_voc_evaluator(dataset_name, tmp_path, year):
    write_random_voc(tmp_path)
    register_pascal_voc(dataset_name, str(tmp_path), "test", year, CLASS_NAMES)
    MetadataCatalog.get(dataset_name).evaluator_type = "pascal_voc"
    replace_builtin_voc_loader(load_builtin_voc_split)
    outputs = make_noisy_outputs(dataset_name)
    # The VOC evaluator rounds boxes and scores, and its sort is not stable.
    scores = iter(np.random.default_rng(0).permutation(1000) / 1000)
    for instances in (output["instances"] for output in outputs):
        instances.pred_boxes.tensor.round_()
        instances.scores = instances.scores.new_tensor([next(scores) for _ in instances.scores])
    assert_metrics_equal_evaluators(dataset_name, outputs, tolerance=1e-4 if year == 2007 else 0.03)


@pytest.mark.parametrize("gt_count", [3, 130])
def test_over_100_detections_per_class(dataset_name, tmp_path, gt_count):
    corners = [(9 * (i % 13), 9 * (i // 13)) for i in range(130)]
    annotations = [(0, [x, y, 8, 8], 0) for x, y in corners[:1] + corners[1 - gt_count :]]
    dataset = register_coco_dataset(dataset_name, tmp_path, ["a"], {"0.png": annotations})
    boxes = [[x, y, x + 8, y + 7] for x, y in corners]
    assert_metrics_equal_evaluators(
        dataset, [make_output(boxes, np.linspace(1, 0.1, 130), [0] * 130)]
    )


def test_image_weights_equal_repeated_images(dataset_name, tmp_path, monkeypatch):
    monkeypatch.setattr(precision_recall, "_CHUNK_SIZE", 202)  # two weight rows per chunk
    rng = np.random.default_rng(1)
    annotations_by_image = [make_random_annotations(rng, 2) for _ in range(9)]
    annotations_by_image.append([(2, [5, 5, 20, 20], 0)])
    annotations_by_file = {f"{i}.png": rows for i, rows in enumerate(annotations_by_image)}
    dataset = register_coco_dataset(dataset_name, tmp_path, CLASS_NAMES, annotations_by_file)
    outputs = make_noisy_outputs(dataset)
    for output in outputs:  # copies of tied scores would interleave
        output["instances"].scores += 1e-3 * torch.rand(len(output["instances"]))
    weights = rng.integers(4, size=(3, 10))
    weights[:, -1] = 0, 2, 0  # class c is absent from two of the resamples
    metrics = record_outputs(dataset, outputs).matches.compute_metrics(weights)
    for row, counts in enumerate(weights):
        image_indices = np.arange(10).repeat(counts)
        copies = {
            f"{copy_index}.png": annotations_by_image[i]
            for copy_index, i in enumerate(image_indices)
        }
        resampled = register_coco_dataset(
            f"{dataset_name}_{row}", tmp_path / str(row), CLASS_NAMES, copies
        )
        expected = compute_expected_metrics(resampled, [outputs[i] for i in image_indices])
        for metric, values in metrics.items():
            assert values[row] == pytest.approx(expected[metric], abs=1e-4)


def test_intervals_are_paired(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, CLASS_NAMES, image_count=30)
    accurate, noisy = (
        record_outputs(dataset, make_noisy_outputs(dataset, noise=n)).matches for n in (2, 3)
    )
    bootstrap = Bootstrap({"accurate": accurate, "same": accurate, "noisy": noisy}, resamples=200)
    assert bootstrap.interval("accurate", "AP", minus="same") == (0, 0, 0)
    interval = bootstrap.interval("accurate", "AP")
    assert interval.low < interval.value == pytest.approx(accurate.compute_metrics()["AP"][0])
    # The per-model intervals overlap, but the paired interval excludes zero.
    assert interval.low < bootstrap.interval("noisy", "AP").high
    assert bootstrap.interval("accurate", "AP", minus="noisy").low > 0


def test_matches_are_independent_of_image_order(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, CLASS_NAMES)
    recorder = record_outputs(dataset, make_noisy_outputs(dataset))
    np.testing.assert_equal(
        vars(recorder.matcher.collect_matches(recorder.images[::-1])), vars(recorder.matches)
    )


def test_bootstrap_raises_for_different_images(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, CLASS_NAMES)
    recorder = record_outputs(dataset, make_noisy_outputs(dataset))
    subset = recorder.matcher.collect_matches(recorder.images[1:])
    with pytest.raises(ValueError, match="model and baseline must be evaluated on the same data"):
        Bootstrap({"model": recorder.matches, "baseline": subset})


def test_metrics_depend_on_output_keys(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, CLASS_NAMES)
    for key, metrics in ("instances", ["AP", "AP50"]), ("proposals", ["AR@10", "AR@100"]):
        matches = record_outputs(dataset, make_noisy_outputs(dataset, keys=[key])).matches
        assert list(matches.compute_metrics()) == metrics
    empty_outputs = [make_output([], [], [])] * len(DatasetCatalog.get(dataset))
    empty_matches = record_outputs(dataset, empty_outputs).matches
    assert [values[0] for values in empty_matches.compute_metrics().values()] == [0, 0, 0, 0]


def test_save_load_round_trip_and_invalid_files(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, ["猫", "b"])
    matches = record_outputs(dataset, make_noisy_outputs(dataset)).matches
    path = tmp_path / "matches.npz"
    matches.save(path)
    np.testing.assert_equal(vars(Matches.load(path)), vars(matches))

    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"matches\.npz is not a valid matches file"):
        Matches.load(path)
    dataclasses.replace(matches, image_ids=np.array([{}])).save(path)
    with pytest.raises(ValueError, match="allow_pickle=False"):
        Matches.load(path)


def test_failed_save_keeps_previous_file(dataset_name, tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError("No space left on device")

    dataset = register_random_dataset(dataset_name, tmp_path, CLASS_NAMES)
    matches = record_outputs(dataset, make_noisy_outputs(dataset)).matches
    path = tmp_path / "matches.npz"
    path.write_text("previous")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        matches.save(path)
    assert path.read_text() == "previous"
