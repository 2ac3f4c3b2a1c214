import copy
from unittest import mock

import pytest
import torch
from detectron2.layers import Conv2d
from detectron2.modeling.backbone.resnet import BasicStem
from torch import nn

from erpn_d2.layers.cpu import convolution
from erpn_d2.layers.cpu.convolution import WinogradConv2d
from erpn_d2.layers.fused_bn import FusedBNConv2d
from erpn_d2.layers.installation import install_resnet_layers, install_winograd_convs
from erpn_d2.layers.stem import PoolFirstStem
from tests.helpers import PAPER, RECOMMENDED, build_small_model

IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")


def copy_and_install(layer, install):
    parent = nn.Sequential(copy.deepcopy(layer))
    install(parent)
    return parent[0]


@pytest.mark.parametrize(
    ("geometry", "uses_winograd"),
    [({}, IS_X86), ({"stride": 2}, False), ({"dilation": 2}, False), ({"groups": 2}, False)],
)
def test_winograd_layer_matches_detectron2_conv(geometry, uses_winograd):
    norm = nn.GroupNorm(4, 128)
    reference = Conv2d(128, 128, 3, padding=1, norm=norm, activation=torch.tanh, **geometry)
    layer = copy_and_install(reference, install_winograd_convs)
    x = torch.randn(1, 128, 41, 43)
    with (
        mock.patch.object(convolution, "winograd_conv2d", wraps=convolution.winograd_conv2d) as spy,
        torch.device("meta"),  # the kernel must not depend on the default device
    ):
        actual = layer(x)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            layer(x)
    assert spy.call_count == uses_winograd
    torch.testing.assert_close(actual, reference(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", ["FrozenBN", "GN"])
@pytest.mark.parametrize("size", [(1, 1), (161, 800), (165, 803), (330, 797), (130, 3000)])
def test_frozen_stem_matches_basic_stem(norm, size):
    reference = BasicStem(out_channels=32, norm=norm).requires_grad_(False)
    stem = copy_and_install(reference, install_resnet_layers)
    images = torch.randn(2, 3, *size)
    assert type(stem) is PoolFirstStem
    torch.testing.assert_close(stem(images), reference(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("preset", "backbone_conv_class"), [(RECOMMENDED, FusedBNConv2d), (PAPER, WinogradConv2d)]
)
def test_build_model_installs_fast_convs(preset, backbone_conv_class):
    def get_conv_classes(module):
        return {type(layer) for layer in module.modules() if isinstance(layer, Conv2d)}

    model = build_small_model(preset)
    assert get_conv_classes(model.backbone.bottom_up) == {backbone_conv_class}
    assert get_conv_classes(model.backbone) == {backbone_conv_class, WinogradConv2d}
    assert get_conv_classes(model.proposal_generator) == {WinogradConv2d}
