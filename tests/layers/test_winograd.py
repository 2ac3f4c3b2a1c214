import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from erpn_d2.layers.cpu.convolution import WinogradConv2d, should_use_winograd
from erpn_d2.layers.cpu.packing import ONEDNN, ConvGeometry, PackedWeightCache
from erpn_d2.layers.cpu.winograd import WinogradFilters, winograd_conv2d

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def run_reference_conv(x, weight, bias):
    return F.conv2d(x.double(), weight.double(), bias.double(), padding=1).float()


def make_conv_inputs(batch_size, in_channels, out_channels, height, width):
    input_shape = batch_size, in_channels, height, width
    shapes = input_shape, (out_channels, in_channels, 3, 3), (out_channels,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_output_and_gradients_match_reference(inputs):
    outputs = winograd_conv2d(*inputs), run_reference_conv(*inputs)
    grad_output = torch.randn(outputs[0].shape)
    results = [(output, *torch.autograd.grad(output, inputs, grad_output)) for output in outputs]
    for actual, expected in zip(*results, strict=True):
        tolerance = 1e-5 * (1 + expected.abs().max().item())
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def serialize_layout(packed_weight):
    return ONEDNN._get_mkldnn_serialized_md(packed_weight).numpy().tobytes()


@given(st.tuples(*[st.integers(1, max_size) for max_size in (3, 20, 20, 13, 13)]))
def test_small_shapes_match_direct_convolution(shape):
    assert_output_and_gradients_match_reference(make_conv_inputs(*shape))


@pytest.mark.parametrize(
    "shape",
    [(2, 5, 3, 130, 201), (1, 2, 2, 9, 2100), (1, 2, 2, 2100, 3), (2, 512, 512, 5, 7)],
    ids=["multiple_strips", "one_tile_row_per_strip", "narrow_input", "tile_size_2"],
)
def test_large_shapes_match_direct_convolution(shape):
    assert_output_and_gradients_match_reference(make_conv_inputs(*shape))


def test_second_order_gradient_matches_direct_convolution():
    inputs = make_conv_inputs(1, 4, 6, 7, 9)

    def compute_penalty_gradient(run_conv):
        loss = run_conv(*inputs).relu_().square().mean()
        (grad_input,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return torch.autograd.grad(grad_input.square().sum(), inputs[1])

    actual, expected = map(compute_penalty_gradient, (winograd_conv2d, run_reference_conv))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_transforms_cached_in_inference_mode_support_training():
    inputs = make_conv_inputs(1, 3, 3, 17, 19)
    with torch.inference_mode():
        WinogradFilters(inputs[1])(inputs[0])
    assert_output_and_gradients_match_reference(inputs)


def test_weight_cache_packs_once_per_required_layout():
    weight, geometry = torch.randn(16 * 128, 128, 1, 1), ConvGeometry(groups=16)
    cache, weights_by_layout = PackedWeightCache(weight.detach, weight.shape, geometry), {}
    for width in range(1, 500, 23):
        x = torch.empty(1, len(weight), 1, width)
        expected = serialize_layout(ONEDNN._reorder_convolution_weight(weight, *geometry, x.shape))
        packed_weight = cache.get_packed_weight(x)
        assert serialize_layout(packed_weight) == expected
        assert weights_by_layout.setdefault(expected, packed_weight) is packed_weight


@pytest.mark.parametrize(
    ("shape", "expected"), [((1, 14, 14), True), ((100, 14, 14), False), ((2, 40, 54), True)]
)
def test_winograd_is_not_used_on_a_batch_of_small_maps(shape, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    conv, x = WinogradConv2d(4, 4, 3, padding=1), torch.zeros(shape[0], 4, *shape[1:])
    assert should_use_winograd(conv, x, min_channels=4, min_positions=100) == expected
