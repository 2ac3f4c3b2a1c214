import io
import json
import math
import os

import matplotlib
import numpy as np
import pytest
from PIL import ExifTags, Image

from erpn_d2 import build_evaluator
from erpn_d2.report import write_report
from tests.evaluation.samples import (
    evaluate_outputs,
    make_noisy_outputs,
    make_output,
    record_outputs,
    register_coco_dataset,
    register_random_dataset,
)
from tests.report.samples import SPECIAL_STRINGS

NARROW_WIDTH = 360
SVM_SCALARS = {"svm/C": 2.0, "svm/gamma": 0.125, "svm/fitness": 0.8, "svm/weight": 0.0}


def make_metric_records(loss_name="loss_cls"):
    records = [
        {"iteration": i, "total_loss": 99 / i, loss_name: 50 / i} for i in range(19, 200, 20)
    ]
    return [
        *records[:5],
        {"iteration": 100, **SVM_SCALARS},
        *records[5:],
        {"iteration": 199, **SVM_SCALARS},
    ]


def write_metrics(path, records):
    path.write_text("".join(json.dumps(record, sort_keys=True) + "\n" for record in records))
    return path


def evaluate_and_write_report(path, dataset, outputs, **kwargs):
    results = evaluate_outputs(build_evaluator(dataset), dataset, outputs)
    write_minimal_report(path, results=results, recorder=record_outputs(dataset, outputs), **kwargs)
    return results


def write_minimal_report(html_path, **kwargs):
    write_report(
        html_path, **{"title": "Run", "facts": {}, "results": {}, "recorder": None, **kwargs}
    )


def test_browser_fixture_detects_requests(browser, html_path):
    html_path.write_text('<img src="external.png">')
    assert browser.load(html_path) == [
        html_path.as_uri(),
        html_path.with_name("external.png").as_uri(),
    ]


def test_full_report_shows_evaluator_results(browser, html_path, dataset_name, tmp_path):
    dataset = register_random_dataset(
        dataset_name, tmp_path / "data", ["a", "b", "c"], image_count=20
    )
    results = evaluate_and_write_report(
        html_path,
        dataset,
        make_noisy_outputs(dataset),
        metrics_file=write_metrics(tmp_path / "metrics.json", make_metric_records()),
        anchor_shapes=np.array([[16, 16], [30, 60]]),
        box_sizes=np.array([[20, 20], [0, 5], [40, 50]]),
    )
    browser.load_and_check(html_path, NARROW_WIDTH)
    browser.load_and_check(html_path)
    assert browser.query_all(".card h3") == [
        "AP by class",
        "Precision vs. recall",
        "Precision by class at IoU 0.50",
        "Miss rate at IoU 0.50",
        "Errors by type",
        "Confusion matrix",
        "Precision and recall vs. threshold",
        "Images with the most errors",
        "Likely label mistakes",
        "Recall vs. IoU",
        "Recall vs. proposal count",
        "Anchor and box shapes",
        "Total loss",
        "Loss terms",
        "Hyperparameter trajectory",
        "Fitness",
        "Weight",
    ]
    bbox, recall, legends = (
        results["bbox"],
        results["proposal_recall"],
        browser.query_all(".legend li"),
    )
    assert browser.query_all("#metrics dd")[0] == f"{bbox['AP']:.1f}"
    for curve, key in ("0.50", "AP50"), ("0.75", "AP75"), ("0.50 to 0.95", "AP"):
        assert f"IoU {curve}: {bbox[key]:.1f}" in legends
    assert f"top 10: {recall['AR@10']:.1f}" in legends
    assert "last: C 2, gamma 0.125" in legends
    miss_rate = record_outputs(dataset, make_noisy_outputs(dataset)).miss_rate
    assert f"mean over the classes: {miss_rate['log_average']:.1f}" in legends
    assert f"b: {miss_rate['by_class']['b']['log_average']:.1f}" in legends
    assert [(row[0], row[2], row[4]) for row in browser.get_rows("#classes")] == [
        (c, f"{bbox[f'AP-{c}']:.1f}", f"{recall[f'AR@100-{c}']:.1f}")
        for c in sorted("abc", key=lambda c: bbox[f"AP-{c}"])
    ]
    assert len(browser.query_all(".example img")) == 16
    assert len(set(browser.query_all(".example b"))) == 8
    assert str(tmp_path) not in html_path.read_text()


def test_special_strings_are_escaped(browser, html_path, dataset_name, tmp_path):
    file_name = "<img src=x onerror=alert(1)> '\"$a_$ 写真.png"
    boxes = [
        (class_index, [12 * class_index, 20, 10, 30], 0)
        for class_index in range(len(SPECIAL_STRINGS))
    ]
    dataset = register_coco_dataset(
        dataset_name, tmp_path / "data", SPECIAL_STRINGS, {file_name: boxes}
    )
    output = make_output([[x, 20, x + 10, 50] for x in range(0, 96, 12)], [0.9] * 8, range(8))
    loss = "loss <img src=x> $^$"
    metrics = write_metrics(tmp_path / "metrics.json", make_metric_records(loss))
    facts = dict(zip(SPECIAL_STRINGS, SPECIAL_STRINGS, strict=True))
    evaluate_and_write_report(
        html_path, dataset, [output], title=SPECIAL_STRINGS[2], facts=facts, metrics_file=metrics
    )
    browser.load_and_check(html_path, NARROW_WIDTH)
    assert browser.driver.title == browser.get_text("h1") == SPECIAL_STRINGS[2]
    assert browser.query_all(".summary dt") == browser.query_all(".summary dd") == SPECIAL_STRINGS
    assert [row[0] for row in browser.get_rows("#classes")] == SPECIAL_STRINGS
    assert {loss, *(f"{text}: 100.0" for text in SPECIAL_STRINGS)} <= set(
        browser.query_all(".legend li")
    )
    assert browser.query_all(".example b") == [file_name]
    labels = {*SPECIAL_STRINGS, *(f"{text} 0.90" for text in SPECIAL_STRINGS)}
    assert set(browser.query_all(".box")) == set(browser.query_all(".box", "e.title")) == labels


def test_examples_ignore_crowds_and_low_scores(browser, html_path, dataset_name, tmp_path):
    instance, crowd = (0, [10, 10, 20, 20], 0), (0, [60, 10, 60, 60], 1)
    matching_box, box_in_crowd, background_box = [10, 10, 30, 30], [70, 20, 80, 30], [0, 70, 20, 90]
    annotations_by_file = {
        "bad.png": [instance],
        "good.png": [instance, crowd],
        "empty.png": [],
        "fair.png": [instance],
    }
    outputs = [
        make_output([background_box], [0.9], [0]),
        make_output([matching_box, box_in_crowd, background_box], [0.7, 0.95, 0.1], [0] * 3),
        make_output([], [], []),
        make_output([matching_box, matching_box], [0.9, 0.8], [0, 0]),
    ]
    evaluate_and_write_report(
        html_path,
        register_coco_dataset(dataset_name, tmp_path / "data", ["only"], annotations_by_file),
        outputs,
    )
    browser.load_and_check(html_path)
    assert "at least 0.700" in browser.get_text("#examples .note")
    assert "precision 50.0%, recall 66.7%" in browser.get_text("#examples .note")
    assert browser.get_text("#best figcaption") == (
        "good.png 1 TP, 0 FP, 0 FN. fair.png 1 TP, 1 FP, 0 FN."
    )
    assert browser.get_text("#worst figcaption") == "bad.png 0 TP, 1 FP, 1 FN."
    assert len(browser.query_all(".box.ignored")) == 2
    assert [row[:2] for row in browser.get_rows("#classes")] == [["only", "3"]]


def test_overlays_align_with_exif_rotated_image(browser, html_path, dataset_name, tmp_path):
    upright = Image.new("RGB", (128, 96))
    upright.paste("white", (90, 10, 120, 40))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.jpg", exif=exif)
    dataset = register_coco_dataset(
        dataset_name, tmp_path, ["a"], {"photo.jpg": [(0, [90, 10, 30, 30], 0)]}
    )
    evaluate_and_write_report(html_path, dataset, [make_output([[90, 10, 120, 40]], [0.9], [0])])
    browser.load_and_check(html_path)
    boxes = browser.driver.find_elements("css selector", ".box")
    assert len(boxes) == 2
    for box in boxes:
        pixels = np.array(Image.open(io.BytesIO(box.screenshot_as_png)).convert("L"))
        assert pixels[8:-8, 8:-8].min() > 200
        assert pixels.shape[0] == pytest.approx(pixels.shape[1], abs=2)


def test_proposal_only_report(browser, html_path, dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path / "data", ["a", "b"])
    evaluate_and_write_report(html_path, dataset, make_noisy_outputs(dataset, keys=["proposals"]))
    browser.load_and_check(html_path)
    titles = ["AR@100 by class", "Recall vs. IoU", "Recall vs. proposal count"]
    assert browser.query_all(".card h3") == titles
    assert set(browser.query_all(".panel-title")) == {"Ground truth", "Proposals"}
    assert browser.query_all(".warning") == []


def test_report_without_detections(browser, html_path, dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path / "data", ["a", "b"], image_count=3)
    evaluate_and_write_report(html_path, dataset, [make_output([], [], [])] * 3)
    browser.load_and_check(html_path)
    assert browser.query_all(".warning") == ["The model output no detections."]
    assert browser.query_all("h3.group") == ["Worst"]
    assert browser.get_rows("#classes")[0][2:] == ["0.0"] * 3


def test_report_with_nan_values_and_missing_image(browser, html_path, dataset_name, tmp_path):
    annotations_by_file = {"a.png": [(0, [10, 10, 20, 20], 0)]}
    dataset = register_coco_dataset(
        dataset_name, tmp_path / "data", ["a", "unused"], annotations_by_file
    )
    boxes = [[10, 10, 30, 30], [math.nan] * 4, [50, 50, 60, 60]]
    records = [{"iteration": i, "total_loss": math.nan, "loss_a": math.inf} for i in range(3)]
    records.append({"iteration": 4, **dict.fromkeys(SVM_SCALARS, math.nan)})
    (tmp_path / "data" / "a.png").unlink()
    evaluate_and_write_report(
        html_path,
        dataset,
        [make_output(boxes, [0.5, 0.9, math.nan], [0] * 3)],
        metrics_file=write_metrics(tmp_path / "metrics.json", records),
        anchor_shapes=np.full((2, 2), math.nan),
    )
    browser.load_and_check(html_path)
    assert "nan" not in browser.get_text().lower().split()
    assert browser.get_rows("#classes")[-1] == ["unused", "0", *"\N{EN DASH}" * 3]
    assert "non-finite" in browser.get_text("#training")
    assert "The image could not be read." in browser.get_text(".example")


def test_report_without_inputs(browser, html_path, tmp_path):
    write_minimal_report(
        html_path, title=os.fsdecode(b"caf\xe9"), metrics_file=tmp_path / "absent.json"
    )
    browser.load_and_check(html_path)
    assert browser.get_text("main") == "No images were evaluated for this report."


def test_report_size_is_bounded(browser, html_path, dataset_name, tmp_path):
    classes = [f"class {i}" for i in range(1000)]
    boxes = [(i, [3 * (i % 40), 3 * (i // 40), 3, 3], 0) for i in range(1000)]
    dataset = register_coco_dataset(dataset_name, tmp_path / "data", classes, {"full.png": boxes})
    rng = np.random.default_rng(0)
    records = [{"iteration": i, "total_loss": rng.random(), **SVM_SCALARS} for i in range(20_000)]
    write_minimal_report(
        html_path,
        recorder=record_outputs(dataset, make_noisy_outputs(dataset, noise=0.3, max_copies=1)),
        metrics_file=write_metrics(tmp_path / "metrics.json", records),
        box_sizes=rng.lognormal(4, 1, (1_000_000, 2)),
    )
    assert html_path.stat().st_size < 1_000_000
    browser.load_and_check(html_path, NARROW_WIDTH)
    assert len(browser.get_rows("#classes")) == 1000
    assert len(browser.query_all("#classes .legend li")) == 3 + 8 + (8 + 1)
    assert browser.query_all("#classes", "e.offsetHeight")[0] < 2000
    assert "boxes are not drawn" in browser.get_text(".example")


def test_report_is_independent_of_matplotlibrc(html_path):
    anchors = np.array([[16.0, 16.0]])
    write_minimal_report(html_path, anchor_shapes=anchors)
    expected = html_path.read_text()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        write_minimal_report(html_path, anchor_shapes=anchors)
    assert html_path.read_text() == expected


def test_failed_write_keeps_previous_report(html_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError("No space left on device")

    html_path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        write_minimal_report(html_path)
    assert [(path, path.read_text()) for path in html_path.parent.iterdir()] == [(html_path, "old")]
