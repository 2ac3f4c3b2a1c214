import copy
import pickle

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import FPN
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from torch import nn

from erpn_d2.inference.acceleration import accelerate
from erpn_d2.modeling import ResNetTrunk
from tests.helpers import (
    RECOMMENDED,
    build_small_model,
    make_synthetic_batches,
    make_synthetic_input,
    run_training_steps,
)


def build_trained_model(device, preset):
    model = build_small_model(preset, device, {"SOLVER.MAX_ITER": 2})
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.weight.uniform_(0.5, 1)
            module.running_mean.normal_(0, 0.1)
    run_training_steps(model, make_synthetic_batches(2))
    return model.eval()


def make_batch(seed, height=96):
    return [
        {"image": make_synthetic_input(seed, height)["image"], "height": 200, "width": 300},
        {"image": make_synthetic_input(seed + 1, 80, 100)["image"]},
    ]


def assert_most_boxes_match(actual, expected):
    """Rounding can reorder boxes with nearly equal scores, or move a score across a threshold."""
    assert len(actual) == pytest.approx(len(expected), abs=2)
    distances = torch.cdist(actual.tensor, expected.tensor, p=torch.inf).amin(dim=1)
    assert (distances < 0.05).float().mean() > 0.9


@pytest.mark.parametrize("preset", [RECOMMENDED, "compositions/cascade_rcnn"])
def test_accelerated_model_matches_original_predictions(device, preset):
    model = build_trained_model(device, preset)
    accelerated = accelerate(model)
    assert not any(isinstance(module, FrozenBatchNorm2d) for module in accelerated.modules())
    assert any(isinstance(module, FrozenBatchNorm2d) for module in model.modules())
    batches = [make_batch(0), make_batch(2, 112)]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = [accelerated(batch) for batch in batches]
        for batch, outputs in zip(batches, results, strict=True):
            for pair in zip(outputs, model(batch), strict=True):
                actual, expected = (output["instances"] for output in pair)
                assert actual.image_size == expected.image_size
                assert_most_boxes_match(actual.pred_boxes, expected.pred_boxes)
                assert_most_boxes_match(*(output["proposals"].proposal_boxes for output in pair))


@pytest.mark.parametrize(("depth", "norm"), [(18, "FrozenBN"), (50, "FrozenBN"), (18, "GN")])
@torch.no_grad()
def test_accelerated_backbone_and_its_copy_match_original_at_any_size(device, depth, norm):
    backbone = ResNetTrunk(depth=depth, freeze_at=0, norm=norm).eval()
    accelerated = accelerate(backbone)
    for shape in (1, 3, 64, 96), (2, 3, 37, 5), (1, 3, 330, 350):
        images = torch.randn(shape)
        expected = backbone(images)
        clone = copy.deepcopy(accelerated).to(device)
        for model, model_device in (accelerated, "cpu"), (clone, device):
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                for name, actual in model(images.to(model_device)).items():
                    assert (actual.cpu() - expected[name]).norm() < 1e-3 * expected[name].norm()


@torch.no_grad()
def test_accelerated_backbone_supports_autocast_and_input_gradients():
    accelerated, images = accelerate(ResNetTrunk(freeze_at=0)), torch.randn(1, 3, 32, 32)
    with torch.autocast("cpu"):
        assert accelerated(images)["res5"].dtype == torch.bfloat16
    with torch.enable_grad():
        accelerated(images.requires_grad_())["res5"].sum().backward()
    assert images.grad.any()


@pytest.mark.parametrize(
    "build_layer",
    [
        pytest.param(lambda: nn.Linear(8, 4), id="linear"),
        pytest.param(lambda: Conv2d(3, 4, 3), id="conv"),
        pytest.param(lambda: BasicStem(norm="FrozenBN"), id="stem"),
        pytest.param(lambda: BasicBlock(3, 4, norm="FrozenBN"), id="residual_block"),
    ],
)
@torch.no_grad()
def test_root_layer_is_replaced_and_picklable_after_use(build_layer):
    layer, x = build_layer(), torch.randn(1, 3, 8, 8)
    accelerated = accelerate(layer)
    assert type(accelerated) is not type(layer)
    torch.testing.assert_close(accelerated(x), layer(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(accelerated))(x), layer(x))


def test_fpn_layer_lists_reference_replacements():
    fpn = accelerate(FPN(ResNetTrunk(), ["res4", "res5"], 8))
    assert fpn.lateral_convs == [fpn.fpn_lateral5, fpn.fpn_lateral4]
    assert Conv2d not in map(type, fpn.lateral_convs + fpn.output_convs)
