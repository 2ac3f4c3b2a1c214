import json
import os

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog, load_proposals_into_dataset
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathHandler, PathManager

from erpn_d2 import build_evaluator, register_dataset
from erpn_d2.data import register_subset
from erpn_d2.evaluation.coco_evaluation import AveragePrecisionEvaluator
from tests.data.samples import (
    make_coco_content,
    make_instances,
    make_perfect_output,
    run_evaluator,
    write_coco,
)
from tests.helpers import format_voc_object, write_voc


def register_records(name, annotations_by_image, size=(200, 200)):
    image = {"height": size[0], "width": size[1], "file_name": "unread.jpg"}
    defaults = {"bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    records = [
        {**image, "image_id": index, "annotations": [defaults | a for a in annotations]}
        for index, annotations in enumerate(annotations_by_image)
    ]
    DatasetCatalog.register(name, lambda: records)
    MetadataCatalog.get(name).thing_classes = ["cat", "dog"]


def make_random_annotation(rng):
    # A coarse grid produces tied IoUs.
    x, y, w, h = (rng.integers((0, 0, 1, 1), (6, 6, 12, 12)) * 12.0).tolist()
    points = np.column_stack(
        [rng.uniform((x, y), (x + w, y + h), (17, 2)), rng.integers(3, size=17)]
    )
    points[:, 2] *= rng.random() < 0.8  # some instances have no labeled keypoints
    return {
        "bbox": [x, y, w, h],
        "category_id": int(rng.integers(2)),
        "iscrowd": int(rng.random() < 0.15),
        "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
        "keypoints": points.ravel().tolist(),
    }


@pytest.mark.parametrize("seed", range(3))
def test_box_mask_and_keypoint_ap_equal_pycocotools(dataset_name, seed):
    rng = np.random.default_rng(seed)
    register_records(
        f"{dataset_name}_source",
        [[make_random_annotation(rng) for _ in range(n)] for n in (0, 3, 12, 18)],
    )
    register_subset(dataset_name, f"{dataset_name}_source", range(4))

    def predict(record):
        noise_rng = np.random.default_rng(record["image_id"])
        false_positives = [make_random_annotation(noise_rng) for _ in range(5)]
        annotations = record["annotations"] * 2 + false_positives
        boxes = np.array([a["bbox"] for a in annotations])
        boxes += 5 * noise_rng.integers(2, size=boxes.shape)
        classes = [a["category_id"] for a in annotations]
        scores = noise_rng.random(len(annotations)).round(1)
        instances = make_instances(record, boxes.tolist(), classes, scores.tolist())
        instances.pred_masks = torch.zeros(len(annotations), 200, 200, dtype=torch.bool)
        for mask, (x, y, w, h) in zip(instances.pred_masks, boxes.astype(int), strict=True):
            mask[y : y + h, x : x + w] = True
        points = np.reshape([a["keypoints"] for a in annotations], (-1, 17, 3))
        instances.pred_keypoints = torch.tensor(points + noise_rng.normal(0, 3, points.shape))
        return instances

    expected = run_evaluator(
        COCOEvaluator(dataset_name, use_fast_impl=False), dataset_name, predict
    )
    actual = run_evaluator(build_evaluator(dataset_name), dataset_name, predict)
    for task in "bbox", "segm", "keypoints":
        assert 5 < expected[task]["AP"] < 95
        assert actual[task] == pytest.approx(expected[task], nan_ok=True)


def test_default_limits_cover_crowded_image(dataset_name, logged_warnings):
    grid = [{"bbox": [10 * (n % 40), 10 * (n // 40), 8, 8]} for n in range(1200)]
    register_records(dataset_name, [grid], size=(400, 400))
    results = run_evaluator(build_evaluator(dataset_name), dataset_name)
    assert results["bbox"]["AP"] == pytest.approx(100)
    assert results["proposal_recall"]["AR@2400"] == 100
    assert not logged_warnings

    limited_results = run_evaluator(
        build_evaluator(dataset_name, max_detections=600, proposal_limits=[300]), dataset_name
    )
    assert limited_results["bbox"]["AP"] == pytest.approx(50, abs=1)
    assert limited_results["proposal_recall"]["AR@300"] == 25
    assert "1200 ground-truth instances, but at most 600" in " ".join(logged_warnings)
    run_evaluator(
        build_evaluator(dataset_name),
        dataset_name,
        lambda record: make_perfect_output(record)[:100],
    )
    assert "1200 ground-truth instances, but at most 100" in " ".join(logged_warnings)


@pytest.mark.parametrize(
    ("extra_box", "difficult_ap", "crowd_ap"),
    [([60, 0, 60, 60], 100, 100), ([70, 10, 9, 9], 100 / 3, 100)],
    ids=["equal_to_ignored_box", "inside_ignored_box"],
)
def test_difficult_and_crowd_rules(dataset_name, tmp_path, extra_box, difficult_ap, crowd_ap):
    objects_xml = format_voc_object("nut", (11, 21, 50, 60)) + format_voc_object(
        "nut", (61, 1, 120, 60), difficult=1
    )
    write_voc(tmp_path / "voc", {"a": objects_xml}, {})
    coco = make_coco_content()
    coco["annotations"] += make_coco_content(bbox=[60, 0, 60, 60], iscrowd=1)["annotations"]
    write_coco(tmp_path / "coco", coco)
    for directory, class_index, expected in ("voc", 0, difficult_ap), ("coco", 1, crowd_ap):
        dataset = register_dataset(dataset_name + directory, tmp_path / directory)["all"]

        def predict(record, class_index=class_index):
            return make_instances(
                record, [extra_box, extra_box, [10, 20, 40, 40]], [class_index] * 3, [0.9, 0.8, 0.7]
            )

        results = run_evaluator(build_evaluator(dataset), dataset, predict)
        assert results["bbox"]["AP"] == pytest.approx(expected)


def test_no_detections_give_zero_ap(synthetic_dataset):
    results = run_evaluator(
        build_evaluator("synthetic_val"), "synthetic_val", lambda r: make_instances(r, [], [])
    )
    assert results["bbox"]["AP"] == results["bbox"]["AP-disc"] == 0


def test_out_of_range_class_raises(synthetic_dataset):
    with pytest.raises(ValueError, match="predicts class 3, but synthetic_val has 3"):
        run_evaluator(
            build_evaluator("synthetic_val"),
            "synthetic_val",
            lambda r: make_instances(r, [[0] * 4], [3]),
        )


def test_stale_coco_conversion_is_ignored(dataset_name, tmp_path):
    register_records(dataset_name, [[{"bbox": [5, 5, 50, 50]}]])
    (tmp_path / f"{dataset_name}_coco_format.json").write_text(json.dumps(make_coco_content()))
    COCOEvaluator(dataset_name, output_dir=str(tmp_path))
    results = run_evaluator(build_evaluator(dataset_name, str(tmp_path)), dataset_name)
    assert results["bbox"]["AP"] == pytest.approx(100)


def test_builtin_coco_registration_and_output_files(dataset_name, tmp_path):
    write_coco(tmp_path, make_coco_content(id=0))
    register_coco_instances(
        dataset_name, {}, str(tmp_path / "labels.json"), str(tmp_path / "images")
    )
    results = run_evaluator(build_evaluator(dataset_name, str(tmp_path)), dataset_name)
    assert results["bbox"]["AP"] == pytest.approx(100)
    assert json.loads((tmp_path / "coco_instances_results.json").read_text()) == [
        {"image_id": 1, "category_id": 7, "bbox": [10, 20, 40, 40], "score": 1}
    ]
    (record,) = load_proposals_into_dataset(
        DatasetCatalog.get(dataset_name), str(tmp_path / "box_proposals.pkl")
    )
    assert record["proposal_boxes"].tolist() == [[10, 20, 50, 60]]


def test_failed_write_keeps_previous_output_file(dataset_name, tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError("No space left on device")

    register_records(dataset_name, [[{"bbox": [5, 5, 50, 50]}]])
    path = tmp_path / "coco_instances_results.json"
    path.write_text("previous")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        run_evaluator(build_evaluator(dataset_name, str(tmp_path)), dataset_name)
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {path: "previous"}


def test_output_uri_uses_path_handler(dataset_name, tmp_path):
    class DirectoryHandler(PathHandler):
        def _get_supported_prefixes(self):
            return [f"{dataset_name}://"]

        def _mkdirs(self, path, **kwargs):
            pass

        def _open(self, path, mode="r", **kwargs):
            return open(tmp_path / os.path.basename(path), mode)

    PathManager.register_handler(DirectoryHandler())
    register_records(dataset_name, [[{"bbox": [5, 5, 50, 50]}]])
    run_evaluator(build_evaluator(dataset_name, f"{dataset_name}://output"), dataset_name)
    assert sorted(os.listdir(tmp_path)) == ["box_proposals.pkl", "coco_instances_results.json"]


def test_unknown_image_id_raises(dataset_name):
    register_records(dataset_name, [[{"bbox": [5, 5, 50, 50]}]])
    (record,) = DatasetCatalog.get(dataset_name)
    evaluator = AveragePrecisionEvaluator(dataset_name)
    evaluator.process([{"image_id": 9}], [{"instances": make_perfect_output(record)}])
    with pytest.raises(ValueError, match=f"image_id 9 is not in {dataset_name}"):
        evaluator.evaluate()
