"""Convolution weights in the memory layouts of oneDNN's CPU kernels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ONEDNN = torch.ops.mkldnn


class ConvGeometry(NamedTuple):
    """Convolution arguments, in the order of oneDNN's operators."""

    padding: tuple[int, ...] = (0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


def supports_onednn(x: Tensor) -> bool:
    """Return whether oneDNN is enabled and `x` is a non-empty float32 CPU tensor in eager mode."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or not x.is_cpu:
        return False
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_enabled = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_float32 and is_enabled and x.numel() > 0


@functools.lru_cache(maxsize=4096)
def _query_layout(
    weight_shape: torch.Size, geometry: ConvGeometry, input_shape: torch.Size, thread_count: int
) -> bytes:
    """Return the serialized memory descriptor. `thread_count` is only part of the cache key."""
    zeros = torch.zeros(weight_shape, dtype=torch.float32, device="cpu")
    packed = ONEDNN._reorder_convolution_weight(zeros, *geometry, input_shape)
    return ONEDNN._get_mkldnn_serialized_md(packed).numpy().tobytes()


class PackedWeightCache:
    """One packed copy of a convolution weight for each layout that an input has required.

    The layout depends on the input's shape. Given another layout, oneDNN reorders the weight at
    every call, which can take fifty times as long as the convolution.

    Args:
        get_weight: returns the unpacked weight; called once for each layout.
        shape: the shape of that weight.
    """

    def __init__(
        self, get_weight: Callable[[], Tensor], shape: torch.Size, geometry: ConvGeometry
    ) -> None:
        self._get_weight, self._shape, self.geometry = get_weight, shape, geometry
        self._weights_by_layout: dict[bytes, Tensor] = {}

    def get_packed_weight(self, x: Tensor) -> Tensor:
        layout = _query_layout(self._shape, self.geometry, x.shape, torch.get_num_threads())
        if layout not in self._weights_by_layout:
            self._weights_by_layout[layout] = ONEDNN._reorder_convolution_weight(
                self._get_weight(), *self.geometry, x.shape
            )
        return self._weights_by_layout[layout]

    def apply_conv(self, x: Tensor, bias: Tensor | None = None, post_op: str = "none") -> Tensor:
        """Convolve (N, C, H, W) `x`, with a fused oneDNN `post_op` such as "relu"."""
        weight = self.get_packed_weight(x)
        return ONEDNN._convolution_pointwise(x, weight, bias, *self.geometry, post_op, [], "")
