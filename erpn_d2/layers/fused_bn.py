"""Fusing a batch norm into the preceding convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from .cpu.convolution import WinogradConv2d


def has_frozen_bn(module: nn.Module) -> bool:
    """Return whether `module` is a Detectron2 `Conv2d` whose norm is a `FrozenBatchNorm2d`."""
    return isinstance(module, Conv2d) and isinstance(module.norm, FrozenBatchNorm2d)


def _has_fixed_norm(module: nn.Module) -> bool:
    """Return whether `module` is a Detectron2 `Conv2d` whose norm is affine in eval mode."""
    norm = module.norm if isinstance(module, Conv2d) else None
    is_batch_norm = isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm)
    return has_frozen_bn(module) or (is_batch_norm and norm.affine and norm.track_running_stats)  # type: ignore[union-attr]


def compute_fused_parameters(conv: Conv2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals `conv` with its batch norm."""
    norm = conv.norm
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    return conv.weight * scale.view(-1, 1, 1, 1), norm.bias.addcmul(shift, scale, value=-1)


def fuse_conv_bn(model: Any) -> None:
    """Fuse and remove every batch norm, in place. For inference: the state_dict keys change."""
    for conv in list(filter(_has_fixed_norm, model.modules())):
        conv.weight, conv.bias = (
            nn.Parameter(tensor.detach(), requires_grad=False)
            for tensor in compute_fused_parameters(conv)
        )
        conv.norm = None


class _FrozenBatchNormFunction(torch.autograd.Function):
    """`FrozenBatchNorm2d` dispatches eight operations, and `F.batch_norm` would save its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Any) -> Tensor:
        ctx.norm = norm
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(x, *statistics, norm.weight, norm.bias, eps=norm.eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        norm = ctx.norm
        statistics = torch.zeros_like(norm.running_mean), norm.running_var
        return F.batch_norm(grad_output, *statistics, norm.weight, eps=norm.eps), None


class FusedBNConv2d(WinogradConv2d):
    """A trainable `Conv2d` that applies its frozen norm to the smaller of weight and output."""

    def forward(self, x: Tensor) -> Tensor:
        # torch.compile fuses the norm with the activation at no cost.
        if not has_frozen_bn(self) or torch.compiler.is_compiling():
            return super().forward(x)
        if self._has_small_output(x):
            x = self.apply_conv(x, self.weight, self.bias)
            is_tracing = torch.jit.is_tracing()
            x = self.norm(x) if is_tracing else _FrozenBatchNormFunction.apply(x, self.norm)
        else:
            x = self.apply_conv(x, *compute_fused_parameters(self))
        return x if self.activation is None else self.activation(x)

    def _has_small_output(self, x: Tensor) -> bool:
        position_count = x.numel() // (x.shape[1] * self.stride[0] * self.stride[1])
        return position_count < self.weight.shape[1:].numel()
