"""Random sampling that depends only on the seed and the iteration, so a resumed run repeats it."""

import numpy as np
import torch
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor

ANCHOR_STREAM, SVM_STREAM, ROI_STREAM = range(3)

_UINT32_MASK = 2**32 - 1
_HASH_MULTIPLIER = 0x45D9F3B  # small enough that no product overflows 63 bits
_GOLDEN_RATIO = 0x9E3779B1


def create_seeded_generator(device: torch.device, *keys: int) -> torch.Generator:
    """Create a generator seeded from `keys`. Detectron2's unset seed, -1, is treated as 0."""
    seed_sequence = np.random.SeedSequence([max(key, 0) for key in keys])
    return torch.Generator(device).manual_seed(int(seed_sequence.generate_state(1)[0]))


def get_random_key(device: torch.device) -> Tensor:
    """Return the `key` of `draw_uniform` for the current iteration and process rank."""
    seed_sequence = np.random.SeedSequence([get_event_storage().iter, comm.get_rank()])
    return torch.full((), int(seed_sequence.generate_state(1)[0]), device=device)


def draw_uniform(key: Tensor, seed: int, stream: int, row_count: int, column_count: int) -> Tensor:
    """Draw uniform values by hashing the arguments and each element's index.

    A `torch.Generator` cannot enter a compiled graph. A hash also gives the same values in eager
    and compiled mode, on any device, and for any number of padding columns.

    Args:
        key: integer scalar from `get_random_key`.
        stream: one of the `*_STREAM` constants; different streams are independent.
    Returns:
        (row_count, column_count) values in [0, 1).
    """
    offset = (max(seed, 0) * 0x85EBCA6B + stream * 0xC2B2AE35) & _UINT32_MASK
    rows = torch.arange(row_count, device=key.device)[:, None] + key
    bits = (rows & 0xFFFFFF) * _GOLDEN_RATIO + (key ^ offset)
    bits = bits + torch.arange(column_count, device=key.device)
    for _ in range(2):
        bits = bits & _UINT32_MASK
        bits = (bits ^ (bits >> 16)) * _HASH_MULTIPLIER
    return ((bits >> 8) & 0xFFFFFF) / 2**24


def subsample_labels(
    positive_mask: Tensor,
    negative_mask: Tensor,
    sample_count: int,
    positive_fraction: float,
    random_keys: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sample positives up to `positive_fraction`, then fill the sample with negatives.

    Args:
        positive_mask, negative_mask: (..., R) boolean.
        random_keys: (..., R) values in [0, 1]; elements with higher keys are sampled first.
    Returns:
        (..., min(sample_count, R)) indices with the positives first, and a mask of the same shape
        that is False where no element was left to sample.
    """
    sample_count = min(sample_count, random_keys.shape[-1])
    random_keys = 1 + random_keys
    max_positives = get_max_positives(sample_count, positive_fraction)
    top_keys, top_indices = (random_keys * positive_mask).topk(max_positives)
    is_sampled_positive = torch.zeros_like(positive_mask).scatter(-1, top_indices, top_keys > 0)
    priorities = (random_keys * negative_mask).masked_fill(is_sampled_positive, 3)
    priorities, indices = priorities.topk(sample_count)
    return indices, priorities > 0


def get_max_positives(sample_count: int, positive_fraction: float) -> int:
    """Return the maximum number of positives that `subsample_labels` samples."""
    return max(1, int(sample_count * positive_fraction))
