"""Pooling for compiled graphs."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def reduce_windows(
    reduction: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    kernel_size: int,
    stride: int,
    padding: tuple[int, int],
    padding_value: float,
) -> Tensor:
    """Reduce each square window of a feature map that needs no gradient.

    With dynamic shapes, torch's pooling operators compile one graph for each remainder of the
    height and width modulo `stride`. This function compiles once, to a single kernel. Training
    does not need it: its sizes are bucketed, so their remainders are constant.

    Args:
        reduction: an elementwise binary function, such as `torch.maximum`.
        x: (N, C, H, W) feature map.
        padding: the number of `padding_value` elements before and after, on both axes.

    Returns:
        (N, C, H_out, W_out) channels-last feature map.
    """
    padded = F.pad(x, padding * 2, value=padding_value)
    windows = padded.unfold(2, kernel_size, stride).unfold(3, kernel_size, stride)
    offsets = range(kernel_size)
    taps = [windows[..., row, column] for row in offsets for column in offsets]
    return functools.reduce(reduction, taps).contiguous(memory_format=torch.channels_last)
