import numpy as np

from erpn_d2.engine import inspect_dataset
from erpn_d2.engine.inspection import compute_best_ious, describe_rare_classes
from tests.helpers import format_voc_object, write_voc


def test_best_iou_uses_concentric_anchors():
    box_sizes, anchor_shapes = np.array([[10, 10], [20, 5]]), np.array([[10, 10], [20, 10]])
    assert compute_best_ious(box_sizes, anchor_shapes).tolist() == [1, 0.5]


def test_anchor_coverage_uses_stride_that_training_selects(tmp_path):
    annotation = format_voc_object("dot", (11, 11, 12, 12))  # 4 input pixels after 2x upscaling
    write_voc(tmp_path, dict.fromkeys("abc", annotation), {"train": "ab", "val": "c"})
    inspection = inspect_dataset(tmp_path)
    assert inspection.training_summary["DFPN stride"] == "4"
    # An anchor is at least one stride wide, so at stride 8 the IoU would be 0.25.
    assert inspection.anchor_ious["Fitted"].min() > 0.99


def test_rare_class_is_named_with_its_likely_spelling():
    (warning,) = describe_rare_classes({"nut": 80, "bolt": 9, "Nuts": 1})
    assert "'Nuts' has 1 training box" in warning and "misspelling of 'nut'" in warning
    assert not describe_rare_classes({"nut": 4, "bolt": 3})
