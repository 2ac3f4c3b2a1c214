import pytest
import torch

from erpn_d2.d2_compat import HAS_TORCHSCRIPT
from tests.helpers import (
    build_small_model,
    make_synthetic_batches,
    make_synthetic_input,
    run_training_steps,
)

pytestmark = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs torch.jit.trace")


class TracingAdapter(torch.nn.Module):
    """Replaces Detectron2's `TracingAdapter`, whose import needs Caffe2 in some builds."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        (detections,) = self.model.inference([{"image": image}], do_postprocess=False)
        return detections.pred_boxes.tensor, detections.scores, detections.pred_classes


@torch.no_grad()
def trace_and_reload(module, path):
    torch.jit.trace(module, make_synthetic_input(0)["image"], check_trace=False).save(path)
    return torch.jit.load(path)


def test_trace_generalizes_to_other_image_sizes(device, tmp_path):
    model = build_small_model(device=device, overrides={"SOLVER.MAX_ITER": 2})
    run_training_steps(model, make_synthetic_batches(2))
    model.proposal_generator.refiner.scorer.weight.fill_(1)
    adapter = TracingAdapter(model).eval()
    traced = trace_and_reload(adapter, tmp_path / "model.ts")
    for size in (96, 128), (41, 59), (230, 170):
        image = make_synthetic_input(1, *size)["image"]
        with torch.no_grad():
            boxes, scores, _ = traced(image)
            expected_boxes, expected_scores, _ = adapter(image)
        assert len(expected_boxes) > 0
        torch.testing.assert_close(scores, expected_scores, atol=1e-3, rtol=0)
        assert (torch.cdist(boxes, expected_boxes, p=1).amin(dim=1) < 0.1).float().mean() > 0.9
