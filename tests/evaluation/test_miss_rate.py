import pytest

from tests.evaluation.samples import make_output, record_outputs, register_coco_dataset

BACKGROUND_BOX = [0, 70, 10, 90]


def make_box(index):
    return [20 * index, 0, 20 * index + 10, 30]


def record_miss_rate(dataset_name, directory, detections, **options):
    """Evaluate (XYXY box, score, class index) `detections` on the first of ten images.

    It has five persons, a crowd of persons at index 5, and two cars. The others are empty.
    """
    annotations = [(0, [20 * index, 0, 10, 30], int(index == 5)) for index in range(6)]
    annotations += [(1, [20 * index, 0, 10, 30], 0) for index in range(2)]
    annotations_by_file = {f"{index}.png": [] if index else annotations for index in range(10)}
    class_names = ["person", "car", "unused"]
    dataset = register_coco_dataset(dataset_name, directory, class_names, annotations_by_file)
    columns = [[detection[index] for detection in detections] for index in range(3)]
    outputs = [make_output(*columns, **options), *[make_output([], [], [], **options)] * 9]
    return record_outputs(dataset, outputs).miss_rate


def test_miss_rate_matches_worked_example(dataset_name, tmp_path):
    detections = [  # each with its class's FPPI and miss rate at that threshold
        (make_box(0), 0.95, 0),  # 0.0, 80
        (make_box(5), 0.90, 0),  # on the crowd, so ignored
        (BACKGROUND_BOX, 0.85, 0),  # 0.1, 80
        (make_box(1), 0.80, 0),  # 0.1, 60
        (make_box(1), 0.75, 0),  # 0.2, 60: a duplicate
        (make_box(2), 0.70, 0),  # 0.2, 40
        *[(BACKGROUND_BOX, 0.6, 0)] * 8,  # 1.0, 40
        (make_box(3), 0.50, 0),  # 1.0, 20
        (BACKGROUND_BOX, 0.40, 0),  # 1.1, 20
        (make_box(4), 0.30, 0),  # 1.1, 0
        (BACKGROUND_BOX, 0.99, 1),  # 0.1, 100
        (make_box(0), 0.20, 1),  # 0.1, 50
        (BACKGROUND_BOX, 0.99, 2),  # of a class without ground truth
    ]
    miss_rate = record_miss_rate(dataset_name, tmp_path, detections)
    expected_fppi = [0.01, 0.0178, 0.0316, 0.0562, 0.1, 0.1778, 0.3162, 0.5623, 1]
    assert miss_rate["fppi"] == pytest.approx(expected_fppi, abs=5e-5)
    assert miss_rate["by_class"] == {
        "person": {
            "curve": [80, 80, 80, 80, 60, 60, 40, 40, 20],
            "log_average": pytest.approx((80**4 * 60**2 * 40**2 * 20) ** (1 / 9)),  # 55.1
        },
        "car": {
            "curve": [100, 100, 100, 100, 50, 50, 50, 50, 50],
            "log_average": pytest.approx((100**4 * 50**5) ** (1 / 9)),  # 68.0
        },
    }
    assert miss_rate["curve"] == [90, 90, 90, 90, 55, 55, 45, 45, 35]
    assert miss_rate["log_average"] == pytest.approx(61.6, abs=0.05)


def test_perfect_class_has_zero_and_undetected_class_has_100(dataset_name, tmp_path):
    detections = [(make_box(index), 0.9, 1) for index in range(2)]
    by_class = record_miss_rate(dataset_name, tmp_path, detections)["by_class"]
    assert [entry["log_average"] for entry in by_class.values()] == [100, 0]


def test_tied_scores_count_as_one_threshold(dataset_name, tmp_path):
    detections = [(make_box(0), 0.9, 1), (BACKGROUND_BOX, 0.9, 1)]
    by_class = record_miss_rate(dataset_name, tmp_path, detections)["by_class"]
    assert by_class["car"]["curve"] == [100] * 4 + [50] * 5


def test_proposal_only_model_has_no_miss_rate(dataset_name, tmp_path):
    detections = [(make_box(0), 0.9, 0)]
    assert record_miss_rate(dataset_name, tmp_path, detections, keys=["proposals"]) is None
