import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import BoxMode
from detectron2.utils.events import EventStorage

from erpn_d2.data import TrainingBoxSizes
from erpn_d2.layers import iou
from erpn_d2.layers.boxes import get_box_sizes
from erpn_d2.modeling import ERPNHead, FittedAnchorGenerator, InterspersedAnchorGenerator
from erpn_d2.modeling.proposal_generator.structures import pad_gt_boxes
from tests.helpers import (
    PAPER,
    build_small_model,
    make_random_image,
    make_synthetic_batches,
    run_training_steps,
)

LARGE_SCALES, SMALL_SCALES = [150, 300, 450, 550], [50, 100, 250, 400]


def generate_paper_anchors(image_sizes_wh, grid_size, device="cpu"):
    generator = InterspersedAnchorGenerator(strides=[8]).to(device)
    features = [torch.zeros(1, 1, *grid_size, device=device)]
    anchors = generator.generate_anchors(
        features, torch.tensor(image_sizes_wh, device=device).float()
    )[0]
    return anchors.view(len(image_sizes_wh), *grid_size, 4, 4).cpu()


def test_interspersed_anchors_match_paper_values(device):
    anchors = generate_paper_anchors([[1000, 600]], (75, 125), device)[0]
    # Area 150^2 at 5:3 is 193.649 x 116.190, centered on (4, 4).
    assert anchors[0, 0, 0].tolist() == pytest.approx([-92.825, -54.095, 100.825, 62.095], abs=0.01)
    # Position (10, 21) has SMALL_SCALES. Area 400^2 is 516.398 x 309.839, centered on (172, 84).
    expected = [-86.199, -70.919, 430.199, 238.919]
    assert anchors[10, 21, 3].tolist() == pytest.approx(expected, abs=0.01)
    scales = get_box_sizes(anchors).prod(dim=-1).sqrt().round().long()
    assert scales[:2, :2].tolist() == [[LARGE_SCALES, SMALL_SCALES], [SMALL_SCALES, LARGE_SCALES]]
    assert torch.equal(scales[2:, 2:], scales[:-2, :-2])


def test_interspersed_anchors_follow_each_image_ratio_and_scale():
    wide, tall = get_box_sizes(generate_paper_anchors([[800, 600], [300, 450]], (4, 4)))[:, 0, 0, 0]
    assert wide.tolist() == pytest.approx([173.205, 129.904], abs=0.01)
    assert tall.tolist() == pytest.approx([61.237, 91.856], abs=0.01)


def test_paper_preset_uses_only_anchors_inside_unpadded_image():
    erpn = build_small_model(PAPER).proposal_generator
    dense = erpn.predict_dense(
        {"dfpn": torch.zeros(2, 384, 75, 100)}, torch.tensor([[800.0, 600], [200, 300]])
    )
    assert dense.valid_mask.shape == (2, 30_000)
    assert 11_000 < dense.valid_mask[0].sum() < 13_000
    inside = dense.anchors[1, dense.valid_mask[1]]
    assert inside.min() >= 0
    assert (inside[:, 2:] <= torch.tensor([200, 300])).all()


def test_fitted_shapes_cover_rare_small_boxes_and_each_cell_spans_size_range():
    cluster_sizes = torch.tensor(
        [[20.0, 12.0]] * 60 + [[60.0, 150.0]] * 700 + [[400.0, 200.0]] * 240
    )
    sizes = cluster_sizes * (0.1 * torch.randn(1000, 2)).exp()
    generator = FittedAnchorGenerator(strides=[8])
    generator.fit(sizes)
    shapes = generator.shapes.view(16, 2)
    ious = iou(torch.cat([-sizes, sizes], 1)[:, None], torch.cat([-shapes, shapes], 1))
    assert ious.amax(dim=1).min() > 0.55
    assert len(shapes.unique(dim=0)) == 16
    areas = generator.shapes[0].prod(dim=-1)  # (cell, anchor)
    assert areas[:, 0].max() < areas[:, -1].min()


def test_fit_accepts_single_box():
    generator = FittedAnchorGenerator(strides=[8])
    generator.fit(torch.tensor([[30.0, 4.0]]))
    torch.testing.assert_close(generator.shapes, torch.tensor([30.0, 8.0]).expand(1, 4, 4, 2))


def test_anchors_are_fitted_only_in_training(synthetic_dataset):
    model = build_small_model(overrides={"DATASETS.TRAIN": ("synthetic_train",)})
    generator = model.proposal_generator.anchor_generator
    model.eval()([{"image": make_random_image(64, 64)}])
    assert not generator.fitted
    run_training_steps(model, make_synthetic_batches(1))
    assert generator.fitted
    assert generator.shapes.max() < 50  # no synthetic box is larger


@pytest.mark.parametrize(
    ("iteration", "manual_size", "expected_size"), [(0, None, 300), (5, None, 20), (0, 50.0, 50)]
)
def test_fine_tuning_refits_loaded_anchors_and_resuming_does_not(
    iteration, manual_size, expected_size
):
    saved = FittedAnchorGenerator(strides=[8])
    saved.fit(torch.full((5, 2), 20.0))
    loaded = FittedAnchorGenerator(strides=[8], box_sizes=lambda: torch.full((5, 2), 300.0))
    loaded.load_state_dict(saved.state_dict())
    if manual_size:
        loaded.fit(torch.full((5, 2), manual_size))
    with EventStorage(iteration):
        loaded([torch.zeros(1, 1, 2, 2)])
    assert loaded.shapes.flatten().tolist() == pytest.approx([expected_size] * 32)


@pytest.mark.parametrize(
    ("dataset", "short_edge", "is_refitted"),
    [("synthetic_train", 96, False), ("synthetic_train", 480, True), ("unregistered", 96, True)],
)
def test_anchors_follow_the_batches_if_they_contradict_the_config(
    synthetic_dataset, dataset, short_edge, is_refitted
):
    box_sizes = TrainingBoxSizes(names=dataset, short_edges=short_edge, max_size=1000)
    generator = FittedAnchorGenerator(strides=[8], box_sizes=box_sizes)
    generator.prepare_for_training()
    initial_shapes = generator.shapes.clone()
    for batch in make_synthetic_batches(32):  # at a short edge of 96
        generator.observe_boxes(pad_gt_boxes([record["instances"] for record in batch]))
    assert torch.equal(generator.shapes, initial_shapes) != is_refitted
    generator.observe_boxes(torch.tensor([[[0.0, 0, 900, 900]]]))  # too late to count
    assert generator.shapes.min() < 15 and 25 < generator.shapes.max() < 50


def test_model_passes_its_batches_to_the_anchors(synthetic_dataset):
    overrides = {"DATASETS.TRAIN": ("synthetic_train",), "INPUT.MIN_SIZE_TRAIN": (480,)}
    model = build_small_model(overrides=overrides)
    run_training_steps(model, make_synthetic_batches(2))
    assert model.proposal_generator.anchor_generator.shapes.max() < 50


def test_training_box_sizes_are_measured_after_resizing(dataset_name):
    box = {"bbox": [10, 10, 30, 50], "bbox_mode": BoxMode.XYXY_ABS}
    ignored = [{**box, "iscrowd": 1}, {**box, "bbox": [5, 5, 5, 9]}]
    records = [
        {"width": 200, "height": 100, "annotations": [box, *ignored]},
        {"width": 1000, "height": 100, "annotations": [box]},
    ]
    DatasetCatalog.register(dataset_name, lambda: records)
    sizes = TrainingBoxSizes(names=dataset_name, short_edges=200, max_size=500)()
    assert sizes.tolist() == [[40, 80], [10, 20]]


@pytest.mark.parametrize(("per_cell", "expected_count"), [(True, 4), (False, 1)])
def test_per_cell_head_has_one_predictor_per_cell(per_cell, expected_count):
    head = ERPNHead(in_channels=8, num_anchors=4, per_cell=per_cell)
    (logits,), (deltas,) = head.predict([torch.ones(1, 8, 5, 6)])
    assert (logits.shape, deltas.shape) == ((1, 4, 5, 6), (1, 16, 5, 6))
    assert len(deltas[0, 0].unique()) == expected_count
    assert torch.equal(deltas[..., 2:, 2:], deltas[..., :-2, :-2])
