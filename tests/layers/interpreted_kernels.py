"""Run by test_triton_kernels.py with TRITON_INTERPRET=1, which must precede Triton's import."""

import pytest
import torch
import torchvision

from erpn_d2.layers import triton_nms, triton_roi_align
from erpn_d2.layers.kernel_check import generate_test_boxes
from erpn_d2.layers.nms import check_nms_kernel
from erpn_d2.layers.roi_align import _convert_rois, check_roi_align_kernel
from tests.helpers import make_random_boxes
from tests.layers.helpers import run_reference_nms

NMS_CASES = {
    "random": lambda: make_random_boxes(150),
    "ties": lambda: generate_test_boxes(1, 150, image_size=8)[0],
    "no_boxes": lambda: make_random_boxes(0),
    "one_box": lambda: make_random_boxes(1),
    "all_suppressed": lambda: make_random_boxes(1).repeat(150, 1),
    "zero_area": lambda: torch.zeros(5, 4),
}


@pytest.mark.parametrize(
    ("case", "threshold", "limit"),
    [
        *((case, 0.25, 200) for case in NMS_CASES),
        ("random", 0.5, 20),
        ("ties", 0.5, 20),
        ("ties", 1.0, 3),
    ],
)
def test_nms_matches_torchvision(case, threshold, limit, monkeypatch):
    monkeypatch.setattr(triton_nms, "TILE_SIZE", 64)
    boxes = NMS_CASES[case]().expand(3, -1, -1)
    valid_mask = torch.rand(boxes.shape[:2]) < torch.tensor([[1.0], [0.5], [0.0]])
    kept = triton_nms.run_nms_kernel(boxes, valid_mask, threshold, limit)
    assert kept.tolist() == run_reference_nms(boxes, valid_mask, threshold, limit)


@pytest.mark.parametrize(("channels", "sampling_ratio", "aligned"), [(5, 2, True), (130, 1, False)])
def test_roi_align_matches_torchvision(channels, sampling_ratio, aligned):
    features = torch.randn(2, channels, 6, 9, requires_grad=True)
    rois = torch.cat([torch.randint(2, (5, 1)), make_random_boxes(5, 40) - 10], dim=1)
    expected = torchvision.ops.roi_align(features, rois, (2, 3), 0.25, sampling_ratio, aligned)
    grad_output = torch.randn_like(expected)
    expected.backward(grad_output)
    rois, features_nhwc = _convert_rois(rois, 0.25, aligned), features.detach().permute(0, 2, 3, 1)
    pooled = triton_roi_align.run_forward(features_nhwc, rois, [2, 3], sampling_ratio)
    grad_input = triton_roi_align.run_backward(
        grad_output.permute(0, 2, 3, 1), rois, features_nhwc.shape, sampling_ratio
    )
    torch.testing.assert_close(pooled.permute(0, 3, 1, 2), expected)
    torch.testing.assert_close(grad_input.permute(0, 3, 1, 2), features.grad)


def test_kernel_checks_pass():
    check_nms_kernel(torch.device("cpu"))
    check_roi_align_kernel(torch.device("cpu"))
