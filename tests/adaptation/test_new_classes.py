import copy

import pytest
import torch

from erpn_d2.adaptation import build_svm_model, extract_views, refit_model, roi_samples
from erpn_d2.adaptation.calibration import fit_calibration
from erpn_d2.config.yacs_adapter import YacsAdapter
from erpn_d2.layers import iou
from erpn_d2.modeling.roi_heads.svm_layers import MAX_VECTORS
from tests.helpers import (
    build_small_config,
    make_input,
    make_random_image,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)

pytestmark = pytest.mark.usefixtures("few_refit_samples")


def build_model(class_count, device="cpu"):
    overrides = {"MODEL.DFPN.IN_FEATURES": ["res2", "res3"], "MODEL.DFPN.OUT_CHANNELS": 32}
    overrides |= {"MODEL.RPN.CONV_DIMS": [80], "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.05}
    config = YacsAdapter(build_small_config(device=device, overrides=overrides))
    return build_svm_model(config, config.build_model(), class_count)


def refit_to(model, examples):
    refit_model(model, extract_views(model, examples), new_classes=True)
    return model


def detect(model, example):
    return run_inference(model, [example])[0]["instances"].to("cpu")


def compute_top_precision(model, examples):
    """Return the fraction of images whose best detection has the right box and class."""
    hits = []
    for example in examples:
        top, gt = detect(model, example)[:1], example["instances"]
        is_match = iou(top.pred_boxes.tensor, gt.gt_boxes.tensor) > 0.5
        hits.append(bool((is_match & (top.pred_classes == gt.gt_classes)).any()))
    return sum(hits) / len(hits)


def test_detects_new_classes_with_one_backbone_pass_per_view(device):
    model, calls = build_model(3, device), []
    hook = model.backbone.register_forward_hook(lambda *_: calls.append(1))
    refit_to(model, [make_synthetic_input(seed) for seed in range(12)])
    hook.remove()
    assert len(calls) == 24
    test_examples = [make_synthetic_input(seed) for seed in range(100, 110)]
    assert compute_top_precision(model, test_examples) >= 0.7

    static_detections = detect(model, test_examples[0])
    model.roi_heads.register_forward_hook(lambda *_: None)  # disables the static graph
    torch.testing.assert_close(detect(model, test_examples[0]).scores, static_detections.scores)
    with pytest.raises(ValueError, match="ERPNROIHeads"):
        run_training_steps(model, make_synthetic_batches(1))


def test_one_box_in_one_image_is_detected_and_absent_classes_are_not():
    image = torch.zeros(3, 64, 64)
    image[0, 16:40, 20:44] = 255
    example = make_input(image, [20, 16, 44, 40], [1])
    model = refit_to(build_model(3), [example])
    model.roi_heads.box_predictor.test_score_thresh = 0.0
    assert compute_top_precision(model, [example]) == 1
    assert set(detect(model, example).pred_classes.tolist()) == {1}


def test_box_that_fills_each_image_is_detected():
    examples = [make_input(make_random_image(48, 48), [0, 0, 48, 48]) for _ in range(3)]
    assert compute_top_precision(refit_to(build_model(1), examples), examples) == 1


def test_200_classes_of_one_box_each_get_samples():
    corners = 16 * torch.cartesian_prod(torch.arange(5), torch.arange(10))
    boxes = torch.cat([corners, corners + 16], dim=1)
    examples = [
        make_input(make_random_image(160, 80), boxes, list(range(start, start + 50)))
        for start in range(0, 200, 50)
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(roi_samples, "POSITIVE_COUNT", MAX_VECTORS // 2)
        model = refit_to(build_model(200), examples)
    assert model.roi_heads.svm_head.class_mask.all()
    assert model.roi_heads.svm_head.classifier.coefficients.isfinite().all()


def test_too_many_classes_are_rejected():
    example = make_input(make_random_image(32, 32), [[0, 0, 9, 9]] * 513, list(range(513)))
    with pytest.raises(ValueError, match=r"513 classes, but .* at most 512"):
        refit_to(build_model(513), [example])


def test_sample_count_does_not_grow_with_image_count(monkeypatch):
    sample_counts, get_samples = [], roi_samples.ROISampleCollector.get_samples

    def record_count(collector):
        samples = get_samples(copy.copy(collector))
        sample_counts.append((len(samples.labels), int(samples.image_indices.max())))
        return samples

    monkeypatch.setattr(roi_samples.ROISampleCollector, "get_samples", record_count)
    refit_to(build_model(3), [make_synthetic_input(seed, 48, 48) for seed in range(80)])
    assert sample_counts == [(3 * 256, 79)]


def test_calibration_recovers_logistic_parameters():
    logits = 2 * torch.randn(20_000)
    targets = torch.bernoulli((1.5 * logits - 1).sigmoid())
    assert fit_calibration(logits, targets).tolist() == pytest.approx([1.5, -1], abs=0.07)
    assert fit_calibration(torch.empty(0), torch.empty(0)).tolist() == [1, 0]
