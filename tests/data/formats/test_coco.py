import math
import os

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog, detection_utils
from detectron2.data.datasets import load_coco_json
from detectron2.evaluation import COCOEvaluator
from pycocotools import mask as mask_tools

from erpn_d2 import build_evaluator, register_dataset
from erpn_d2.data import summarize
from tests.data.samples import get_boxes, make_coco_content, run_evaluator, write_coco, write_image

EXPECTED_BOXES = [[("nut", 10, 20, 40, 40, 0)]]
TRIANGLE = [[10, 20, 50, 20, 10, 60]]


@pytest.mark.parametrize(
    ("json_path", "image_path", "file_name", "split"),
    [
        ("annotations/instances_val.json", "val/a.jpg", "a.jpg", "val"),
        ("annotations/instances_default.json", "images/default/b/a.jpg", "b/a.jpg", "all"),  # CVAT
        ("annotations/person_keypoints_Train.json", "images/Train/a.jpg", "a.jpg", "Train"),
        ("valid/_annotations.coco.json", "valid/a.jpg", "a.jpg", "valid"),  # Roboflow
        ("result.json", "images/a.jpg", "images\\a.jpg", "all"),  # Label Studio
        ("result.json", "images/a.jpg", "..\\..\\media\\upload\\4\\a.jpg", "all"),  # Label Studio
        ("result.json", "images/a b.jpg", "/data/local-files/?d=a%20b.jpg", "all"),  # Label Studio
        ("LABELS.JSON", "A.JPG", "a.jpg", "all"),
        ("instances_custom.json", "a.jpg", "a.jpg", "all"),
    ],
)
def test_layout_is_detected(dataset_name, tmp_path, json_path, image_path, file_name, split):
    write_coco(tmp_path, make_coco_content(file_name), json_path, image_path)
    (tmp_path / "notes.json").write_text("{}")
    assert register_dataset(dataset_name, tmp_path) == {split: f"{dataset_name}_{split}"}
    assert get_boxes(f"{dataset_name}_{split}") == EXPECTED_BOXES
    (record,) = DatasetCatalog.get(f"{dataset_name}_{split}")
    assert record["file_name"] == str(tmp_path / image_path)


def test_splits_with_conflicting_category_ids_share_classes(dataset_name, tmp_path):
    write_coco(tmp_path, make_coco_content(), "train.json")
    val_content = make_coco_content(category_id=3) | {"categories": [{"id": 3, "name": "nut"}]}
    splits = register_dataset(
        dataset_name, write_coco(tmp_path, val_content, "val.json", encoding="utf-16")
    )
    assert get_boxes(splits["train"]) == get_boxes(splits["val"]) == EXPECTED_BOXES
    assert MetadataCatalog.get(splits["val"]).thing_classes == ["nut", "washer"]
    assert (
        get_boxes(register_dataset(f"{dataset_name}_one", tmp_path / "val.json")["all"])
        == EXPECTED_BOXES
    )


def add_roboflow_supercategory(coco):
    coco["categories"] = [
        {"id": 0, "name": "parts", "supercategory": "none"},
        *({**category, "supercategory": "parts"} for category in coco["categories"]),
    ]


def quote_ids(coco):
    for entry in coco["images"] + coco["categories"]:
        entry["id"] = str(entry["id"])


def update_first(key, **changes):
    """Return a function that updates the first entry of `coco[key]`."""
    return lambda coco: coco[key][0].update(changes)


@pytest.mark.parametrize(
    "mutate",
    [
        add_roboflow_supercategory,
        quote_ids,
        update_first("annotations", id=0, segmentation=[[]], area=None),
        update_first("annotations", bbox=["10", "20", "40.0", "40"], iscrowd="0", image_id="1"),
        update_first("annotations", iscrowd=0.0, category_id=7.0, score=math.nan),
        update_first("annotations", iscrowd="false", bbox=[50, 60, -40, -40]),
        update_first("annotations", bbox=[], segmentation=TRIANGLE[0]),
        update_first("images", width=None, height=0),
        lambda coco: coco["annotations"][0].pop("iscrowd"),
    ],
)
def test_nonstandard_values_are_normalized(dataset_name, tmp_path, mutate):
    coco = make_coco_content()
    mutate(coco)
    dataset = register_dataset(dataset_name, write_coco(tmp_path, coco))["all"]
    assert get_boxes(dataset) == EXPECTED_BOXES
    assert DatasetCatalog.get(dataset)[0]["image_id"] == 1
    assert MetadataCatalog.get(dataset).thing_classes == ["washer", "nut"]
    for evaluator in build_evaluator(dataset), COCOEvaluator(dataset, use_fast_impl=False):
        assert run_evaluator(evaluator, dataset)["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (update_first("annotations", category_id=9), "unknown category_id 9"),
        (update_first("annotations", image_id=9), "unknown image_id 9"),
        (update_first("annotations", bbox=[0, 0, math.nan, 1]), "four finite numbers, got .*nan"),
        (
            update_first("annotations", bbox=[1, 2, 3]),
            r"four finite numbers, got \(1.0, 2.0, 3.0\)",
        ),
        (update_first("annotations", bbox=[1, 2, 3, "n/a"]), r"annotations\[0\]\.bbox"),
        (update_first("annotations", bbox=[0.1, 0.2, 0.5, 0.5]), "in pixels"),
        (
            update_first("annotations", segmentation=[[0, 0, 1e9, 0, 0, 9]]),
            r"polygon .* in \[-1280, 1280\]",
        ),
        (
            update_first("annotations", segmentation={"size": [10**6, 9], "counts": [1]}),
            r"RLE size .* must be \[96, 128\]",
        ),
        (update_first("annotations", keypoints=[1, 2]), "keypoints"),
        (update_first("images", file_name="missing.jpg"), "missing.jpg not found"),
        (update_first("images", file_name="../outside.jpg"), "outside.jpg not found"),
        (update_first("images", width=96, height=128), "declared size .* 96x128"),
        (update_first("categories", id=3), "duplicate category_id 3"),
        (lambda coco: coco["images"].append(coco["images"][0]), "duplicate image_id 1"),
        (lambda coco: coco["images"].append({"id": 2, "file_name": "b/a.jpg"}), "same image"),
        (lambda coco: coco.pop("categories"), "missing .*categories"),
    ],
)
def test_invalid_content_error_names_file(dataset_name, tmp_path, mutate, message):
    coco = make_coco_content()
    mutate(coco)
    write_image(tmp_path / "outside.jpg")
    with pytest.raises(ValueError, match=rf"labels\.json: .*{message}"):
        register_dataset(dataset_name, write_coco(tmp_path / "data", coco))


@pytest.mark.parametrize(("size", "message"), [(50, "not valid JSON.*line 1"), (2**32, "limit")])
def test_truncated_or_oversized_file_error_names_file(dataset_name, tmp_path, size, message):
    os.truncate(write_coco(tmp_path, make_coco_content()) / "labels.json", size)
    with pytest.raises(ValueError, match=rf"labels\.json: .*{message}"):
        register_dataset(dataset_name, tmp_path)


def test_declared_size_may_ignore_exif_orientation(dataset_name, tmp_path):
    write_coco(tmp_path, make_coco_content(bbox=[0, 100, 9, 20]))
    write_image(tmp_path / "images/a.jpg", orientation=8)
    (record,) = DatasetCatalog.get(register_dataset(dataset_name, tmp_path)["all"])
    assert (record["width"], record["height"]) == (96, 128)
    assert record["annotations"][0]["bbox"] == [0, 100, 9, 20]


def test_masks_and_keypoints_match_detectron2_loader(dataset_name, tmp_path):
    coco = make_coco_content(segmentation=TRIANGLE, area=800)
    crowd = {"id": 2, "iscrowd": 1, "segmentation": {"size": [96, 128], "counts": [5, 9, 12274]}}
    coco["annotations"].append(coco["annotations"][0] | crowd)
    write_coco(tmp_path, coco, "annotations/instances_val.json")
    coco["annotations"][0]["keypoints"] = [12, 22, 2, 30, 25, 1, 0, 0, 0]
    coco["categories"][0]["keypoints"] = ["L_tip", "heel", "R_tip"]
    write_coco(tmp_path, coco, "annotations/person_keypoints_val.json")

    dataset = register_dataset(dataset_name, tmp_path)["val"]
    annotations = DatasetCatalog.get(dataset)[0]["annotations"]
    expected_records = load_coco_json(
        str(tmp_path / "annotations/person_keypoints_val.json"), "", dataset_name
    )
    expected_instance, expected_crowd = expected_records[0]["annotations"]
    assert annotations[0] == expected_instance | {"area": 800}
    assert np.array_equal(
        *(mask_tools.decode(a["segmentation"]) for a in (annotations[1], expected_crowd))
    )
    assert annotations[1]["keypoints"] == [0] * 9
    assert detection_utils.create_keypoint_hflip_indices(dataset) == [2, 1, 0]
    exported_records = load_coco_json(
        MetadataCatalog.get(dataset).json_file, "", f"{dataset_name}_exported"
    )
    assert exported_records[0]["annotations"][0] == expected_instance


def test_missing_mask_is_built_from_box(dataset_name, tmp_path):
    coco = make_coco_content(segmentation=TRIANGLE)
    coco["annotations"] += make_coco_content(segmentation=[])["annotations"]
    dataset = register_dataset(dataset_name, write_coco(tmp_path, coco))["all"]
    annotations = DatasetCatalog.get(dataset)[0]["annotations"]
    masks = detection_utils.annotations_to_instances(annotations, (96, 128)).gt_masks
    assert masks.area().tolist() == [800, 1600]
    assert "Used the box as the mask" in summarize(dataset).problems[0]


@pytest.mark.parametrize(
    ("annotation", "expected_box"),
    [
        ({"attributes": {"occluded": False, "rotation": 90.0}}, (45, 25, 10, 40)),
        ({"attributes": {"rotation": "330"}}, (30.1795, 30.6699, 39.6410, 28.6603)),
        ({"attributes": {"rotation": 0.0}}, (30, 40, 40, 10)),
        ({"attributes": {"rotation": "clockwise"}}, (30, 40, 40, 10)),
        ({"attributes": ["rotation"]}, (30, 40, 40, 10)),
        ({"attributes": {"rotation": 90.0}, "segmentation": TRIANGLE}, (30, 40, 40, 10)),
    ],
)
def test_cvat_rotated_box_becomes_enclosing_box(dataset_name, tmp_path, annotation, expected_box):
    write_coco(tmp_path, make_coco_content(bbox=[30, 40, 40, 10], **annotation))
    [[(_, *box, _)]] = get_boxes(register_dataset(dataset_name, tmp_path)["all"])
    assert box == pytest.approx(expected_box, abs=1e-4)


@pytest.mark.parametrize(
    ("attributes", "is_crowd"),
    [(None, 1), ({"occluded": False}, 0), ({"occluded": False, "is_crowd": True}, 1)],
)
def test_cvat_brush_mask_is_not_a_crowd(dataset_name, tmp_path, attributes, is_crowd):
    mask = {"size": [96, 128], "counts": [5, 9, 12274]}
    write_coco(tmp_path, make_coco_content(iscrowd=1, segmentation=mask, attributes=attributes))
    assert get_boxes(register_dataset(dataset_name, tmp_path)["all"])[0][0][-1] == is_crowd


def test_label_studio_keypoints_belong_to_their_box(dataset_name, tmp_path):
    coco = make_coco_content()
    coco["categories"].append({"id": 0, "name": "default", "keypoints": ["top", "tip"]})
    keypoints = {"category_id": 0, "keypoints": [12, 22, 2, 0, 0, 0], "bbox": [12, 22, 0, 0]}
    coco["annotations"].append({"image_id": 1, **keypoints})
    name = register_dataset(dataset_name, write_coco(tmp_path, coco))["all"]
    assert MetadataCatalog.get(name).thing_classes == ["washer", "nut"]
    assert MetadataCatalog.get(name).keypoint_names == ["top", "tip"]
    (annotation,) = DatasetCatalog.get(name)[0]["annotations"]
    assert annotation["keypoints"][:3] == [12.5, 22.5, 2]


def test_fiftyone_splits_with_unlabeled_test(dataset_name, tmp_path):
    unlabeled = make_coco_content()
    del unlabeled["annotations"]
    for split, coco in ("train", make_coco_content()), ("test", unlabeled):
        write_coco(tmp_path / split, coco, image_path="data/a.jpg")
    splits = register_dataset(dataset_name, tmp_path)
    assert (len(get_boxes(splits["train"])[0]), get_boxes(splits["test"])) == (1, [[]])
