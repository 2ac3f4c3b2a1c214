"""Inference layers that call oneDNN's fused operators as torch.compile does, without compiling.

Weights are transformed and packed once, so Winograd's algorithm is faster on smaller layers than
in training. A residual block's addition and ReLUs are fused into its convolutions. Except for
float32 inference on a CPU, each layer falls back to the `forward` of its base class.
"""

from typing import Any

import torch
from detectron2.layers import Conv2d
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn

from ..fused_bn import FusedBNConv2d
from ..replacement import replace_modules
from ..stem import PoolFirstStem
from .convolution import WinogradConv2d, should_use_winograd
from .packing import ONEDNN, ConvGeometry, PackedWeightCache, supports_onednn
from .winograd import WinogradFilters


def _is_onednn_inference(x: Tensor) -> bool:
    return supports_onednn(x) and not x.requires_grad


class _PackedWeightMixin(nn.Module):
    _packed_weight: Any = None
    _winograd_filters: WinogradFilters | None = None

    def __getstate__(self) -> dict[str, Any]:
        # oneDNN tensors can be neither copied nor pickled.
        return {**super().__getstate__(), "_packed_weight": None, "_winograd_filters": None}


class _PackedLinear(_PackedWeightMixin, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not _is_onednn_inference(x) or x.dim() != 2:  # torch is faster on a ViT's many tokens
            return super().forward(x)
        if self._packed_weight is None:
            self._packed_weight = ONEDNN._reorder_linear_weight(self.weight, len(x))
        return ONEDNN._linear_pointwise(x, self._packed_weight, self.bias, "none", [], "")


class _PackedConv2d(_PackedWeightMixin, WinogradConv2d):
    weight: Any
    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        if not _is_onednn_inference(x):
            return super().forward(x)
        if self.norm is None and isinstance(self.activation, nn.ReLU):
            return self.forward_relu(x)
        if filters := self._get_winograd_filters(x):
            return self.apply_norm_and_activation(filters(x, self.bias))
        return self.apply_norm_and_activation(self._get_weight_cache().apply_conv(x, self.bias))

    def forward_relu(
        self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False
    ) -> Tensor:
        """Return `relu(self(x) + residual)`. The layer must have no norm."""
        if filters := self._get_winograd_filters(x):
            output = filters(x, self.bias)
            return (output if residual is None else output.add_(residual)).relu_()
        cache = self._get_weight_cache()
        if residual is None:
            return cache.apply_conv(x, self.bias, post_op="relu")
        output = residual if overwrite_residual else residual.clone()
        post_ops: Any = "add", 1, "relu", [], ""
        return ONEDNN._convolution_pointwise_(
            output, x, cache.get_packed_weight(x), self.bias, *cache.geometry, *post_ops
        )

    def _get_winograd_filters(self, x: Tensor) -> WinogradFilters | None:
        # AVX-512 doubles the speed of the multiplications, but not that of the transforms.
        min_channels = 128 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64
        if not should_use_winograd(self, x, min_channels, min_positions=100):
            return None
        self._winograd_filters = self._winograd_filters or WinogradFilters(self.weight)
        return self._winograd_filters

    def _get_weight_cache(self) -> PackedWeightCache:
        if self._packed_weight is None:
            geometry = ConvGeometry(*(getattr(self, name) for name in ConvGeometry._fields))
            self._packed_weight = PackedWeightCache(self.weight.detach, self.weight.shape, geometry)
        return self._packed_weight


class _FusedBlockMixin(nn.Module):
    shortcut: Any

    def forward(self, x: Tensor) -> Tensor:
        if not _is_onednn_inference(x):
            return super().forward(x)
        convs: Any = [conv for conv in self.children() if conv is not self.shortcut]
        residual = x if self.shortcut is None else self.shortcut(x)
        for conv in convs[:-1]:
            x = conv.forward_relu(x)
        return convs[-1].forward_relu(x, residual, overwrite_residual=self.shortcut is not None)


class _FusedBasicBlock(_FusedBlockMixin, BasicBlock):
    pass


class _FusedBottleneckBlock(_FusedBlockMixin, BottleneckBlock):
    pass


_LAYER_CLASSES: dict[type, type[nn.Module]] = {
    nn.Linear: _PackedLinear,
    BasicStem: PoolFirstStem,
    Conv2d: _PackedConv2d,
    WinogradConv2d: _PackedConv2d,
    FusedBNConv2d: _PackedConv2d,
}
_BLOCK_CLASSES: dict[type, type[nn.Module]] = {
    BasicBlock: _FusedBasicBlock,
    BottleneckBlock: _FusedBottleneckBlock,
}


def install_onednn_layers(model: nn.Module) -> nn.Module:
    """Replace the supported layers and residual blocks of `model`, in place.

    Args:
        model: a model whose weights no longer change, because the new layers cache them.

    Returns:
        `model`, or its replacement if it is itself a supported layer or block.
    """
    return replace_modules(replace_modules(model, _select_layer_class), _select_block_class)


def _select_layer_class(layer: nn.Module) -> type[nn.Module] | None:
    # oneDNN takes only numeric padding, not "same" or "valid".
    has_string_padding = isinstance(getattr(layer, "padding", None), str)
    return None if has_string_padding else _LAYER_CLASSES.get(type(layer))


def _select_block_class(block: nn.Module) -> type[nn.Module] | None:
    is_fusable = all(type(conv) is _PackedConv2d and conv.norm is None for conv in block.children())
    return _BLOCK_CLASSES.get(type(block)) if is_fusable else None
