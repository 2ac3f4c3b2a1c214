import copy
import json

import numpy as np
import onnxruntime
import pytest
import torch

from erpn_d2.inference.onnx_export import check_agreement, export_onnx
from erpn_d2.modeling.refinement.scorer import SVMScorer
from projects.onnx_example import detect
from tests.helpers import (
    build_small_model,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)


def make_rgb_array(seed, *size):
    return make_synthetic_input(seed, *size)["image"].permute(1, 2, 0).contiguous().numpy()


@pytest.fixture(scope="module")
def model():
    model = build_small_model(overrides={"SOLVER.MAX_ITER": 2, "TEST.DETECTIONS_PER_IMAGE": 20})
    run_training_steps(model, make_synthetic_batches(2))
    model.proposal_generator.refiner.scorer.weight.fill_(1)
    return model.eval()


@pytest.fixture(scope="module")
def graph(model):
    return export_onnx(
        model, {"preprocessing": json.dumps({"short_side": 96, "max_long_side": 200})}
    )


def test_graph_agrees_with_pytorch_at_other_sizes(model, graph):
    images = [make_rgb_array(1, 30, 47), make_rgb_array(2, 96, 128), make_rgb_array(3, 300, 181)]
    assert check_agreement(graph, model, images) == [20, 20, 20]


def test_graph_agrees_where_pooling_window_exceeds_border(model, graph):
    (logits,) = onnxruntime.InferenceSession(graph).run(
        ["objectness_logits"], {"image": make_rgb_array(4, 35, 43)}
    )
    (output,) = run_inference(model, [make_synthetic_input(4, 35, 43)])
    expected = output["proposals"].objectness_logits
    np.testing.assert_allclose(logits[:10], expected[:10], atol=2e-3)


def test_check_agreement_detects_different_svm(model, graph):
    modified_model = copy.deepcopy(model)
    modified_model.proposal_generator.refiner.scorer.coefficients.neg_()
    with pytest.raises(ValueError, match="disagrees with PyTorch"):
        check_agreement(graph, modified_model, [make_rgb_array(2, 96, 128)])


def test_graph_handles_image_without_detections(model, monkeypatch):
    monkeypatch.setattr(model.roi_heads.box_predictor, "test_score_thresh", 0.999)
    assert check_agreement(export_onnx(model, {}), model, [make_rgb_array(2, 96, 128)]) == [0]


def test_example_returns_boxes_in_original_pixels(model, graph):
    upscaled = make_rgb_array(2, 96, 128).repeat(2, axis=0).repeat(2, axis=1)
    boxes, _, _ = detect(onnxruntime.InferenceSession(graph), upscaled[:, :, ::-1].copy())
    expected = run_inference(model, [make_synthetic_input(2)])[0]["instances"].pred_boxes.tensor
    np.testing.assert_allclose(boxes[0], 2 * expected[0], atol=0.1)


def test_unsupported_model_raises():
    with pytest.raises(ValueError, match="Only a two-stage detector of boxes or masks"):
        export_onnx(build_small_model("compositions/proposal_network"), {})


def test_mask_rcnn_exports_with_batch_axis():
    overrides = {"MODEL.ROI_MASK_HEAD.CONV_DIM": 8, "TEST.DETECTIONS_PER_IMAGE": 5}
    model = build_small_model("compositions/mask_rcnn", overrides=overrides).eval()
    graph, images = export_onnx(model, {}, (8, 100)), [make_rgb_array(i, 64, 80) for i in range(3)]
    tiny_count, count = check_agreement(
        graph, model, [make_rgb_array(0, 30, 47)[:2, :2].copy(), images[0]]
    )
    assert tiny_count < count == 5
    session = onnxruntime.InferenceSession(graph)
    masks, counts = session.run(["masks", "counts"], {"images": np.stack(images)})
    assert masks.shape == (3, 8, 28, 28) and counts[:, 0].tolist() == [5, 5, 5]
    assert not masks[:, 5:].any()
    assert np.array_equal(masks[2], session.run(["masks"], {"images": images[2][None]})[0][0])


def test_svm_with_large_c_has_no_rounding_noise():
    scorer, features = SVMScorer(512, 9), torch.randn(200, 9)
    scorer.vectors.copy_(torch.randn(256, 9).repeat(2, 1))  # equal samples with opposite labels
    scorer.coefficients.copy_(35_000 * torch.tensor([1.0, -1]).repeat_interleave(256))
    scorer.gamma.fill_(0.01)
    assert scorer(features).abs().max() < 1e-6


def test_vit_graph_agrees_with_pytorch_at_other_sizes():
    overrides = {"MODEL.TIMM.NAME": "test_vit", "TEST.DETECTIONS_PER_IMAGE": 20}
    model = build_small_model("erpn_DINOv2_S", overrides=overrides)
    run_training_steps(model, make_synthetic_batches(1))
    images = [make_rgb_array(1, 70, 47), make_rgb_array(2, 96, 200)]
    assert check_agreement(export_onnx(model.eval(), {}), model, images) == [20, 20]
