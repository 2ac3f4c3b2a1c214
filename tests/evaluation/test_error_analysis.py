"""A worked example: one image with five objects and seven detections."""

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, BoxMode, Instances

from erpn_d2.evaluation.thresholds import select_thresholds
from erpn_d2.inference.filtering import DetectionFilter, resolve_thresholds
from erpn_d2.report import DetectionRecorder
from erpn_d2.report.errors import describe_errors
from tests.data.samples import make_instances

CLASSES = ["cat", "dog"]
# x, class and score of 10x10 boxes. Cats are at x = 0, 20, 40 and 60; a dog is at 80.
DETECTIONS = [
    (100, 0, 0.9),  # background
    (20, 1, 0.8),  # classification
    (0, 0, 0.7),  # correct
    (1, 0, 0.6),  # duplicate
    (46, 0, 0.5),  # localization
    (80, 1, 0.4),  # correct
    (120, 1, 0.1),  # background, below the threshold
]


@pytest.fixture
def recorder(dataset_name):
    annotations = [
        {"bbox": [x, 0, 10, 10], "bbox_mode": BoxMode.XYWH_ABS, "category_id": int(x == 80)}
        for x in range(0, 100, 20)
    ]
    record = {
        "image_id": 1,
        "file_name": "a.jpg",
        "width": 200,
        "height": 10,
        "annotations": annotations,
    }
    DatasetCatalog.register(dataset_name, lambda: [record])
    MetadataCatalog.get(dataset_name).thing_classes = CLASSES
    xs, classes, scores = zip(*DETECTIONS, strict=True)
    instances = make_instances(record, [[x, 0, 10, 10] for x in xs], classes, scores)
    proposals = Instances(
        (10, 200), proposal_boxes=instances.pred_boxes, objectness_logits=instances.scores
    )
    recorder = DetectionRecorder(dataset_name)
    recorder.process([record], [{"instances": instances, "proposals": proposals}])
    recorder.evaluate()
    return recorder


def test_errors_are_counted_by_type(recorder):
    analysis = recorder.error_analysis
    assert analysis["threshold"] == pytest.approx(0.4)
    assert list(analysis["false_positives"].values()) == [1, 1, 1, 1]
    assert analysis["misses"] == {"total": 3, "never_proposed": 2, "proposed_but_rejected": 1}
    cells = {(cell["true"], cell["predicted"]): cell["count"] for cell in analysis["confusion"]}
    assert cells == {
        ("cat", "cat"): 1,
        ("dog", "dog"): 1,
        ("cat", "dog"): 1,
        ("cat", None): 2,
        (None, "cat"): 3,
    }
    mistakes = [
        (m["labeled"], m["predicted"], m["box"][0]) for m in analysis["likely_label_mistakes"]
    ]
    assert mistakes == [(None, "cat", 100), ("cat", "dog", 20)]
    assert "lost to detections with the wrong class" in describe_errors(analysis)


def test_lost_ap_equals_hand_computed_values(recorder):
    # Cat AP is a precision of 1/2 at 26 of the 101 recall thresholds, and dog AP is 1/2.
    cat_ap = 50 * 26 / 101
    assert recorder.error_analysis["ap50_lost"] == pytest.approx(
        {
            "classification": (200 / 3 * 51 / 101 - cat_ap + 50) / 2,
            "localization": (50 * 51 / 101 - cat_ap) / 2,
            "duplicate": 0,
            "background": cat_ap / 2,
            "missed": (50 * 34 / 101 - cat_ap) / 2,
        }
    )


def test_thresholds_by_f1_precision_and_class(recorder):
    stored = select_thresholds(recorder.matches, 2, "val")
    assert (stored.best_f1, stored.precision, stored.recall) == pytest.approx((0.399, 100 / 3, 40))
    assert resolve_thresholds(None, 0.3, CLASSES, stored) == pytest.approx([0.399, 0.399])
    assert resolve_thresholds(None, 0.2, CLASSES, stored) == pytest.approx([0.099, 0.099])
    assert resolve_thresholds({"dog": 0.7}, None, CLASSES, stored) == pytest.approx([0.399, 0.7])
    assert resolve_thresholds(None, None, CLASSES, None) == [0.5, 0.5]
    with pytest.raises(ValueError, match=r"the highest is 0\.33"):
        resolve_thresholds(None, 0.9, CLASSES, stored)
    with pytest.raises(ValueError, match="class 'cow'"):
        resolve_thresholds({"cow": 0.7}, None, CLASSES, stored)


def test_filter_applies_class_thresholds_and_agnostic_nms():
    instances = Instances(
        (9, 9),
        pred_boxes=Boxes(torch.tensor([[0, 0, 4, 4], [0, 0, 4, 4], [5, 5, 9, 9]])),
        scores=torch.tensor([0.9, 0.8, 0.3]),
        pred_classes=torch.tensor([0, 1, 1]),
    )
    assert DetectionFilter([0.95, 0.2])(instances).pred_classes.tolist() == [1, 1]
    assert DetectionFilter(None, agnostic_nms=True)(instances).scores.tolist() == pytest.approx(
        [0.9, 0.3]
    )
