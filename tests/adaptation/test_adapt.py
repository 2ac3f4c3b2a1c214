import copy

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer

from erpn_d2 import adapt
from erpn_d2.adaptation.augmentation import augment_image
from erpn_d2.layers import iou
from tests.helpers import (
    PAPER,
    assert_same_outputs,
    build_small_model,
    make_input,
    make_random_image,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)


def compute_proposal_recall(model, batch):
    iou_matrices = [
        iou(
            record["instances"].gt_boxes.tensor[:, None],
            output["proposals"].proposal_boxes.tensor.cpu(),
        )
        for record, output in zip(batch, run_inference(model, batch), strict=True)
    ]
    return (torch.cat([ious.amax(dim=1) for ious in iou_matrices]) > 0.6).float().mean()


def test_adaptation_improves_recall_and_survives_checkpoint_round_trip(device, tmp_path):
    model = build_small_model(device=device)
    test_batch = [make_synthetic_input(seed) for seed in range(100, 130)]
    original_state = copy.deepcopy(model.state_dict())
    example_without_boxes = make_input(make_random_image(40, 90), [])
    adapted = adapt(model, [*map(make_synthetic_input, range(9)), example_without_boxes])
    assert compute_proposal_recall(model, test_batch) < 0.3
    assert compute_proposal_recall(adapted, test_batch) > 0.7
    torch.testing.assert_close(model.state_dict(), original_state)

    changed_modules = {
        k.split(".")[1] for k, v in adapted.state_dict().items() if not v.equal(original_state[k])
    }
    assert changed_modules == {"anchor_generator", "head", "refiner"}
    assert adapted.proposal_generator.refiner.scorer.fitted
    DetectionCheckpointer(adapted, str(tmp_path)).save("adapted")
    DetectionCheckpointer(model).load(str(tmp_path / "adapted.pth"))
    assert_same_outputs(
        run_inference(model, test_batch[:1]), run_inference(adapted, test_batch[:1])
    )
    for refitted_model in model, adapted:  # in training, the linear map would give deltas of -10
        run_training_steps(refitted_model, [test_batch[:2]], lr=1e-6)
        assert refitted_model.proposal_generator.head.anchor_deltas.bias.abs().max() < 0.01


@pytest.mark.usefixtures("few_refit_samples")
def test_adapt_accepts_single_small_image_without_svm():
    model = build_small_model(overrides={"MODEL.ERPN.SVM.ENABLED": False})
    example = make_input(make_random_image(16, 16), [2, 2, 6, 6])
    assert len(run_inference(adapt(model, [example]), [example])[0]["proposals"]) > 0


def test_augmented_boxes_align_with_augmented_images():
    image = torch.zeros(1, 60, 80)
    image[:, 10:20, 5:45] = 1
    box = torch.tensor([[5.0, 10, 45, 20]])
    generator = torch.Generator().manual_seed(0)
    for epoch in range(4):
        view, boxes = augment_image(image, box, epoch, generator, flip_vertically=True)
        rows, columns = (view[0] > 0.5).nonzero().T
        mask_box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (boxes[0] - mask_box).abs().max() <= 1
    assert box.tolist() == [[5, 10, 45, 20]]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "at least one non-empty ground-truth box"),
        (
            [make_input(make_random_image(9, 9), [3, 3, 3, 3])],
            "at least one non-empty ground-truth box",
        ),
        ([{"image": make_random_image(9, 9)}], r'examples\[0\] must have .* "instances"'),
        (
            [make_synthetic_input(0), make_input(make_random_image(9, 9), [0, 0, torch.nan, 3])],
            r"examples\[1\] contains NaN or Inf",
        ),
        ([make_synthetic_input(0)] * 1001, "at most 1000"),
    ],
)
def test_adapt_rejects_invalid_examples(examples, message):
    with pytest.raises(ValueError, match=message):
        adapt(build_small_model(), examples)


def test_adapt_rejects_unsupported_model():
    with pytest.raises(ValueError, match="recommended preset"):
        adapt(build_small_model(PAPER), [make_synthetic_input(0)])
    with pytest.raises(ValueError, match="at least 80 hidden channels"):
        adapt(build_small_model(overrides={"MODEL.RPN.CONV_DIMS": [64]}), [make_synthetic_input(0)])
