import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import Boxes, BoxMode, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from erpn_d2.config import heuristics
from erpn_d2.data.slicing import Slicing, TileMapper
from erpn_d2.engine import Predictor, evaluate
from erpn_d2.inference.slicing import predict_sliced
from tests.config.test_auto_config import make_summary
from tests.engine.helpers import train_tiny_run

SLICING = Slicing(scale=1.0, tile_size=50, overlap=24, has_large_objects=False)


def detect_rectangles(inputs):
    """A perfect detector: each gray level is an object. It also detects the visible parts."""
    outputs = []
    for record in inputs:
        pixels, boxes = record["image"][0], []
        for level in pixels.unique()[1:] if pixels.min() == 0 else pixels.unique():
            rows, columns = (pixels == level).nonzero().T
            boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        count, boxes = len(boxes), Boxes(torch.tensor(boxes).view(-1, 4).float())
        fields = {"scores": torch.ones(count), "pred_classes": torch.zeros(count).long()}
        outputs.append({"instances": Instances(pixels.shape, pred_boxes=boxes, **fields)})
    return outputs


@given(st.integers(0, 230), st.integers(0, 150), st.integers(4, 170), st.integers(4, 60))
def test_object_of_any_size_and_position_gives_one_detection(x, y, width, height):
    pixels = np.zeros((210, 400, 3), np.uint8)
    pixels[y : y + height, x : x + width] = 200
    instances = predict_sliced(pixels, detect_rectangles, SLICING, T.NoOpTransform(), 3)[
        "instances"
    ]
    assert instances.pred_boxes.tensor.tolist() == [[x, y, x + width, y + height]]


@given(st.integers(1, 900), st.integers(1, 900))
def test_windows_are_equal_and_cover_image_with_overlap(width, height):
    windows = np.array(SLICING.list_windows(width, height))
    assert len(np.unique(windows[:, 2:] - windows[:, :2], axis=0)) == 1
    assert [*windows[0, :2], *windows[-1, 2:]] == [0, 0, width, height]
    starts, ends = np.unique(windows[:, 0]), np.unique(windows[:, 2])
    assert (ends[:-1] - starts[1:] >= SLICING.overlap).all()


def test_training_tile_keeps_box_on_its_object(tmp_path):
    pixels = np.zeros((300, 400, 3), np.uint8)
    pixels[200:220, 100:130] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    annotation = {"bbox": [100, 200, 30, 20], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    record = {
        "file_name": str(tmp_path / "a.png"),
        "width": 400,
        "height": 300,
        "annotations": [annotation],
    }
    augmentations = [T.ResizeShortestEdge(99, 999), T.RandomFlip()]
    mapper = TileMapper(
        DatasetMapper(True, augmentations=augmentations, image_format="RGB"),
        Slicing(0.5, 80, 20, False),
    )
    np.random.seed(0)
    samples = [sample for sample in map(mapper, [record] * 20) if len(sample["instances"])]
    assert 12 <= len(samples) < 20
    for sample in samples:
        rows, columns = (sample["image"][0] > 100).nonzero().T
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert sample["image"].shape == (3, 40, 40)
        np.testing.assert_allclose(sample["instances"].gt_boxes.tensor[0], extent, atol=1)


@pytest.mark.parametrize(
    ("image_size", "box_size", "expected"), [(3000, 60, True), (3000, 300, False), (640, 8, False)]
)
def test_slicing_is_selected_if_resizing_makes_boxes_tiny(image_size, box_size, expected):
    summary = make_summary()
    summary.box_sizes_wh, summary.box_image_sizes_wh = (
        np.full((5, 2), box_size),
        np.full((5, 2), image_size),
    )
    assert heuristics.needs_slicing(summary, 320) == expected


def test_sliced_run_is_recorded_and_followed(tiny_dataset, tmp_path):
    run = train_tiny_run(tiny_dataset, tmp_path, {"INPUT.MIN_SIZE_TEST": 24}, steps=1, slice=True)
    assert len(run.slicing.list_windows(96, 64)) > 1
    recall = evaluate(tmp_path, device="cpu")["proposal_recall"]["AR@100"]
    assert recall == pytest.approx(run.results["proposal_recall"]["AR@100"])
    output = Predictor(tmp_path, device="cpu")(tiny_dataset / "val/0000.jpg", proposals=True)
    assert output["instances"].image_size == (64, 96) and len(output["proposals"]) > 100
