"""A faster ResNet stem. Its convolution's output is the largest tensor of a training step."""

import torch
import torch.nn.functional as F
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BasicStem
from torch import Tensor

from .cpu.packing import supports_onednn
from .fused_bn import compute_fused_parameters
from .windows import reduce_windows

_PIXELS_PER_STRIP = 2**17
_STRIDE = 4
# Output rows at a strip's ends whose receptive field includes the strip's padding.
_TOP_HALO, _BOTTOM_HALO = 2, 1


class PoolFirstStem(BasicStem):
    """`BasicStem` with the max pooling before the ReLU, which then has a quarter of the input.

    If frozen and on a CPU, it processes an image in horizontal strips that fit in the cache.
    """

    def forward(self, images: Tensor) -> Tensor:
        conv = self.conv1
        is_frozen = not (images.requires_grad or any(p.requires_grad for p in self.parameters()))
        is_norm_pointwise = isinstance(conv.norm, FrozenBatchNorm2d | None)
        if not (is_frozen and is_norm_pointwise and supports_onednn(images)):
            return _apply_max_pool(conv(images)).relu_()
        if conv.norm is None:
            return _run_stem_in_strips(images, conv.weight, conv.bias)
        return _run_stem_in_strips(images, *compute_fused_parameters(conv))


def _apply_max_pool(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and not x.requires_grad:
        return reduce_windows(torch.maximum, x, 3, 2, (1, 1), -torch.inf)
    return F.max_pool2d(x, 3, stride=2, padding=1)


@torch.library.custom_op("erpn::resnet_stem", mutates_args=())
def _run_stem_in_strips(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = (-(-length // _STRIDE) for length in images.shape[2:])
    shape = len(images), len(weight), height, width
    outputs = torch.empty(
        shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last
    )
    rows_per_strip = max(_PIXELS_PER_STRIP // (width * _STRIDE**2), 16)
    for image, output in zip(images.split(1), outputs.split(1), strict=True):
        for start in range(0, height, rows_per_strip):
            halo_start, end = max(start - _TOP_HALO, 0), start + rows_per_strip
            strip = image[:, :, halo_start * _STRIDE : (end + _BOTTOM_HALO) * _STRIDE]
            strip = _apply_max_pool(F.conv2d(strip, weight, bias, stride=2, padding=3))
            strip = strip[:, :, start - halo_start : end - halo_start]
            torch.clamp(strip, min=0, out=output[:, :, start:end])
    return outputs
