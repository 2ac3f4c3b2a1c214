import pytest
import torch
from detectron2.modeling import StandardROIHeads, build_model
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from erpn_d2.modeling import ClassShortcut, ERPNROIHeads
from erpn_d2.modeling.proposal_generator.structures import PaddedProposals
from erpn_d2.modeling.roi_heads.centering import Centering
from erpn_d2.modeling.roi_heads.sampling import ROISampler
from tests.helpers import (
    assert_same_outputs,
    build_small_config,
    build_small_model,
    make_input,
    make_random_image,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)


def make_features(device="cpu"):
    features = {"dfpn": torch.rand(1, 128, 8, 8), "top": torch.rand(1, 512, 2, 2)}
    return {name: feature_map.to(device) for name, feature_map in features.items()}


def make_proposals(boxes, objectness=0.5):
    boxes = Boxes(torch.tensor(boxes).float().view(-1, 4))
    logits = torch.full((len(boxes),), objectness).logit()
    return Instances((64, 64), proposal_boxes=boxes, objectness_logits=logits)


def build_with_builtin_predictor(cfg):
    model = build_model(cfg)
    predictor = FastRCNNOutputLayers(cfg, model.roi_heads.box_head.output_shape)
    model.roi_heads = ERPNROIHeads(cfg, model.backbone.output_shape(), box_predictor=predictor)
    return model


def test_centering_updates_only_in_training_iterations(device):
    centering = Centering(2).to(device)
    for values in [1.0, 10], [3.0, 30]:
        centering(torch.tensor(values, device=device).view(1, 2, 1, 1).expand(5, 2, 3, 3))
    centering(torch.zeros(0, 2, 3, 3, device=device))
    with torch.no_grad():
        centering(torch.ones(4, 2, device=device))
    assert centering.eval()(torch.zeros(1, 2, device=device)).tolist() == [[-2, -20]]


def test_class_shortcut_pools_only_inside_box(device):
    shortcut = ClassShortcut(in_feature="top", channels=2, stride=32, num_classes=1).to(device)
    shortcut.eval().cls_score.weight.data.copy_(torch.eye(2))
    feature_map = torch.zeros(1, 2, 4, 8, device=device)
    feature_map[:, 0, :, :4] = feature_map[:, 1, :, 4:] = 1
    rois = torch.tensor([[0.0, 0, 0, 100, 100], [0, 150, 0, 250, 100]], device=device)
    assert shortcut({"top": feature_map}, rois).argmax(dim=1).tolist() == [0, 1]


def test_each_pass_moves_box_and_objectness_scales_score(device):
    roi_heads = build_small_model(device=device).roi_heads.eval()
    for tensor in roi_heads.box_predictor.parameters():
        tensor.data.zero_()
    roi_heads.box_predictor.bbox_pred.bias.data[0] = 5  # a quarter of the width to the right
    proposals = make_proposals([0, 0, 20, 20], objectness=0.16).to(device)
    (detections,), _ = roi_heads(None, make_features(device), [proposals])
    assert detections.pred_boxes.tensor.tolist() == [[10, 0, 30, 20]] * 3
    assert detections.scores.tolist() == pytest.approx([0.25 * 0.4] * 3)


def test_checkpoint_without_centering_and_shortcut_predicts_identically():
    single_pass = {"MODEL.ERPN.BOX_PASSES": 1, "MODEL.ERPN.OBJECTNESS_POWER": 0.0}
    builtin_head = {
        "MODEL.ERPN.CLASS_SHORTCUT": False,
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    }
    saved, loaded = (
        build_small_model(overrides=single_pass | builtin_head),
        build_small_model(overrides=single_pass),
    )
    assert not loaded.load_state_dict(saved.state_dict(), strict=False).unexpected_keys
    assert_same_outputs(
        run_inference(saved, [make_synthetic_input(0)]),
        run_inference(loaded, [make_synthetic_input(0)]),
    )


@pytest.mark.parametrize(
    ("jittered_rois", "min_count", "max_count"), [(0, 1, 1), (12, 8, 13), (64, 16, 25)]
)
def test_jittered_rois_add_positives(device, jittered_rois, min_count, max_count):
    overrides = {
        "MODEL.ERPN.JITTERED_ROIS": jittered_rois,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 256,
    }
    roi_heads = build_small_model(device=device, overrides=overrides).roi_heads
    target = make_input(make_random_image(99, 99), [20, 20, 60, 70])["instances"].to(device)
    background = Instances(
        (99, 99),
        proposal_boxes=Boxes(torch.tensor([[0.0, 0, 5, 5]])),
        objectness_logits=torch.ones(1),
    )
    with EventStorage():
        (sampled,) = roi_heads.label_and_sample_proposals([background.to(device)], [target])
    positives = sampled.proposal_boxes.tensor[sampled.gt_classes == 0]
    assert min_count <= len(positives.unique(dim=0)) <= max_count


@pytest.mark.parametrize("jittered_rois", [0, 64])
@pytest.mark.parametrize(
    ("class_balance", "expected_fraction"), [(0.0, 0.1), (0.5, 0.25), (1.0, 0.5)]
)
def test_class_balance_increases_rare_class_fraction(
    device, jittered_rois, class_balance, expected_fraction
):
    boxes = torch.tensor([[20.0 * i, 0, 20 * i + 10, 10] for i in range(10)])
    gt_boxes = boxes.to(device).expand(10, -1, -1)
    gt_classes = torch.tensor([0] * 9 + [2], device=device).expand(10, -1)
    proposal_boxes = gt_boxes.repeat(1, 0 if jittered_rois else 1000, 1)
    sampler = ROISampler(
        Matcher([0.5], [0, 1]), 400, 1.0, 3, jittered_rois, False, class_balance, seed=0
    )
    image_sizes_wh, key = gt_boxes.new_tensor([[200, 10]] * 10), torch.tensor(0, device=device)
    rois = sampler(
        PaddedProposals(proposal_boxes, proposal_boxes[..., 0]),
        gt_boxes,
        gt_classes,
        image_sizes_wh,
        key,
    )
    classes = rois.gt_classes[rois.valid_mask]
    assert float((classes == 2).sum() / (classes < 3).sum()) == pytest.approx(
        expected_fraction, abs=0.06
    )


def test_plain_erpn_roi_heads_equal_standard_roi_heads():
    disabled = {
        "VOTE_THRESH": 1.0,
        "CLASS_SHORTCUT": False,
        "BOX_PASSES": 1,
        "OBJECTNESS_POWER": 0.0,
    }
    overrides = {f"MODEL.ERPN.{key}": value for key, value in disabled.items()}
    model = build_small_model(overrides=overrides)
    baseline = build_small_model(overrides={"MODEL.ROI_HEADS.NAME": "StandardROIHeads"})
    baseline.load_state_dict(model.state_dict())
    assert "FastROIAlign" in repr(model.roi_heads)
    actual, expected = (
        run_inference(model, [make_synthetic_input(0)])[0]["instances"]
        for model in (model, baseline)
    )
    torch.testing.assert_close(actual.scores, expected.scores)
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("class_agnostic", [True, False])
def test_builtin_predictor_composes_with_shortcut_and_passes(class_agnostic):
    overrides = {
        "MODEL.ERPN.VOTE_THRESH": 1.0,
        "MODEL.ERPN.OBJECTNESS_POWER": 0.0,
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": class_agnostic,
        "TEST.DETECTIONS_PER_IMAGE": 10,
    }
    cfg = build_small_config(overrides=overrides)
    model, reference = build_with_builtin_predictor(cfg), build_model(cfg)
    run_training_steps(model, make_synthetic_batches(2))
    assert model.roi_heads.class_shortcut.cls_score.weight.any()
    reference.load_state_dict(model.state_dict())
    batch = [make_synthetic_input(8), make_synthetic_input(9, 64, 80)]
    outputs = [run_inference(variant, batch) for variant in (model, reference)]
    for actual, expected in zip(*outputs, strict=True):
        actual, expected = actual["instances"], expected["instances"]
        assert len(actual) == 10
        torch.testing.assert_close(actual.scores, expected.scores)
        boxes = actual.pred_boxes.tensor, expected.pred_boxes.tensor
        torch.testing.assert_close(*boxes, atol=1e-3, rtol=0)


def test_train_on_pred_boxes_composes_with_shortcut():
    model = build_small_model(overrides={"MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True})
    roi_heads, features, results = model.roi_heads, make_features(), []
    roi_heads.box_predictor.bbox_pred.bias.data[0] = 5
    target = make_input(make_random_image(64, 64), [10, 10, 30, 30])["instances"]
    with torch.no_grad():  # the running means stay constant
        for forward_box in ERPNROIHeads._forward_box, StandardROIHeads._forward_box:
            with EventStorage():
                rois = roi_heads.label_and_sample_proposals(
                    [make_proposals([0, 0, 20, 20])], [target]
                )
                sampled_boxes = rois[0].proposal_boxes.tensor
                losses = forward_box(roi_heads, features, rois)
            results.append((losses, rois[0].proposal_boxes.tensor))
    assert roi_heads.class_shortcut is not None  # untrained, so its logits are zero
    assert (results[0][1][:, 0] > sampled_boxes[:, 0] + 2).all()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("build", [build_model, build_with_builtin_predictor])
def test_image_without_proposals_has_no_detections(build):
    roi_heads = build(build_small_config()).roi_heads.eval()
    (detections,), _ = roi_heads(None, make_features(), [make_proposals([])])
    assert len(detections) == 0
