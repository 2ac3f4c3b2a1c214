import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from erpn_d2.layers import roi_align
from tests.helpers import make_random_boxes


@given(
    input_size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    output_size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    sampling_ratio=st.integers(0, 3),
    aligned=st.booleans(),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_values_and_gradients_match_torchvision(
    device, input_size, output_size, sampling_ratio, aligned, memory_format
):
    torch.manual_seed(0)
    features = (
        torch.randn(2, 5, *input_size).to(device, memory_format=memory_format).requires_grad_()
    )
    boxes = make_random_boxes(30) - 25  # some cross each border, and some are entirely outside
    boxes[0, 2:] = boxes[0, :2]
    rois = torch.cat([torch.randint(2, (30, 1)), boxes], dim=1).to(device)
    grad_output = torch.randn(30, 5, *output_size).to(device)

    results = []
    for function in roi_align, torchvision.ops.roi_align:
        pooled = function(features, rois, output_size, 0.25, sampling_ratio, aligned)
        results.append((pooled, *torch.autograd.grad(pooled, features, grad_output)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_no_rois_give_empty_output_and_zero_gradient(device):
    features = torch.randn(1, 4, 6, 6, device=device, requires_grad=True)
    pooled = roi_align(features, torch.zeros(0, 5, device=device), (7, 7), 1.0, 2)
    pooled.sum().backward()
    assert pooled.shape == (0, 4, 7, 7)
    assert not features.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_features_preserve_dtype(device, dtype):
    features = torch.randn(1, 200, 9, 9, device=device, dtype=dtype, requires_grad=True)
    rois = torch.tensor([[0.0, 1, 2, 7, 8]], device=device)
    pooled = roi_align(features, rois, (2, 2), 1.0, 2)
    pooled.sum().backward()
    expected = torchvision.ops.roi_align(features.float(), rois, (2, 2), 1.0, 2, True)
    torch.testing.assert_close(pooled, expected.to(dtype))
    assert float(features.grad.float().sum()) == pytest.approx(200 * 4, rel=0.01)


def test_custom_operator_passes_opcheck(device):
    features = torch.randn(2, 6, 7, 4, device=device, requires_grad=True)
    rois = torch.tensor([[1.0, 1, 2, 3, 3]], device=device)
    torch.library.opcheck(torch.ops.erpn.roi_align.default, (features, rois, [2, 3], 2))
