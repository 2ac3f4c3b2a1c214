"""Operations on batches that are padded to a common length. All can be compiled and traced."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def batched_gather(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[i][indices[i]]` for each image i.

    Args:
        values: (N, R, *value_shape).
        indices: (N, *index_shape) indices into R.

    Returns:
        (N, *index_shape, *value_shape).
    """
    if torch.jit.is_tracing():  # in ONNX, the indexing below fails on empty indices
        pairs = zip(values, indices, strict=True)
        return torch.stack([image_values[image_indices] for image_values, image_indices in pairs])
    if values.dim() == indices.dim() == 2:
        return values.gather(1, indices)
    batch_indices = torch.arange(values.shape[0], device=values.device)
    return values[batch_indices.view(-1, *[1] * (indices.dim() - 1)), indices]


def select_topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the highest of (N, R) `scores` and their indices, each (N, min(count, R))."""
    length: Any = scores.shape[1]
    # In a trace the length is a tensor, and `min` would record only one branch.
    return scores.topk(length.clamp(max=count) if torch.jit.is_tracing() else min(count, length))


def split_chunks(tensor: Tensor, size: int, dim: int = 0) -> Sequence[Tensor]:
    """Split `tensor` into chunks of `size` along `dim`, to bound the memory of an operation.

    A traced or compiled graph gets one chunk, because it would specialize on the chunk count.
    """
    is_capturing_graph = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return [tensor] if is_capturing_graph else tensor.split(size, dim)


def pad_and_stack(tensors: Sequence[Tensor], value: float = 0) -> Tensor:
    """Stack N tensors of shape (R_i, ...), padded with `value`.

    Returns:
        (N, R, ...), where R is at least 1 and at least each R_i.
    """
    first = tensors[0]
    if len(tensors) == 1:  # the only case that can be traced
        return F.pad(first, (0, 0) * (first.dim() - 1) + (0, 1), value=value)[None]
    placeholder = first.new_zeros(1, *first.shape[1:])
    return pad_sequence([*tensors, placeholder], batch_first=True, padding_value=value)[:-1]


def count_valid(valid_mask: Tensor) -> Any:
    """Count the true values in each row of (N, R) `valid_mask`, with one synchronization.

    Returns:
        A list of N ints or, in a trace, an (N,) tensor.
    """
    counts = valid_mask.sum(dim=1)
    return counts if torch.jit.is_tracing() else counts.tolist()
