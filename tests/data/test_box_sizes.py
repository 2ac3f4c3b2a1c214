import sys

import numpy as np
import pytest
from detectron2.data import DatasetCatalog
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.structures import BoxMode

from erpn_d2.data import TrainingBoxSizes
from erpn_d2.data.box_sizes import compute_resize_scales
from tests.data.samples import write_image

IMAGE_SIZES_WH = np.array([(640, 480), (333, 500), (97, 97), (2000, 150), (31, 900)])


@pytest.mark.parametrize("max_size", [None, 500, 1333])
@pytest.mark.parametrize("short_edge", [0, 96, 800])
def test_resize_scales_match_resize_shortest_edge(short_edge, max_size):
    resize = ResizeShortestEdge(short_edge, max_size or sys.maxsize, "choice")
    scales = compute_resize_scales(IMAGE_SIZES_WH, short_edge, max_size)
    for (width, height), scale in zip(IMAGE_SIZES_WH.tolist(), scales, strict=True):
        transform = resize.get_transform(np.empty((height, width), np.uint8))
        (expected_size,) = transform.apply_coords(np.array([[width, height]], float))
        # Detectron2 rounds the output size to whole pixels.
        assert [width * scale, height * scale] == pytest.approx(expected_size, abs=0.501)


def test_resize_scales_accept_per_image_and_missing_short_edge():
    image_sizes = np.array([(200, 100)] * 3)
    assert compute_resize_scales(image_sizes, np.array([50, 0, 400]), 600).tolist() == [0.5, 1, 3]
    assert compute_resize_scales(image_sizes, None, 50).tolist() == [1, 1, 1]


def test_training_box_sizes_cycle_short_edges_and_open_only_resized_images(dataset_name, tmp_path):
    annotations = [{"bbox": [0, 0, 10, 20], "bbox_mode": BoxMode.XYWH_ABS}]
    records = [
        {"file_name": str(write_image(tmp_path / "a.jpg", (128, 96))), "annotations": annotations},
        {"file_name": str(tmp_path / "missing.jpg"), "annotations": annotations},
        {"width": 48, "height": 64, "annotations": annotations},
    ]
    DatasetCatalog.register(dataset_name, lambda: records)
    box_sizes = TrainingBoxSizes(names=dataset_name, short_edges=[192, 0], max_size=1000)()
    assert box_sizes.tolist() == [[20, 40], [10, 20], [40, 80]]
