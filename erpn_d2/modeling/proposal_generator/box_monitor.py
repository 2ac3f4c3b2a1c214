"""Detecting that the model gets boxes of other sizes than the config predicts.

Detectron2 gives a model no access to its data loader. Crops, tiles or a custom mapper show only
in the training batches.
"""

import math

import torch
from detectron2.utils import comm
from torch import Tensor

from ...layers.boxes import get_box_sizes

_BATCH_COUNT = 32  # within the warmup of any real schedule, so the head has learned little
_MIN_LOG_RATIO = math.log(1.25)
_MIN_STANDARD_ERRORS = 4


class BoxMonitor:
    """Compares the first training batches with (K, 2) `expected_sizes_wh`, which may be empty."""

    def __init__(self, expected_sizes_wh: Tensor) -> None:
        self._expected_log_sizes = expected_sizes_wh.log()
        self._has_mismatch = not len(expected_sizes_wh)
        self._batches: list[Tensor] = []

    def is_finished(self) -> bool:
        return len(self._batches) == _BATCH_COUNT

    def add_batch(self, gt_boxes: Tensor) -> Tensor | None:
        """Record (N, G, 4 or more) boxes, padded with empty ones. All processes must call it.

        Returns:
            After batch 1, 2, 4 and so on, the (K, 2) sizes so far, if they are not as expected.
        """
        self._batches.append(gt_boxes)
        if len(self._batches).bit_count() != 1:
            return None
        local_sizes = [
            sizes for batch in self._batches for sizes in get_box_sizes(batch.cpu()[..., :4])
        ]
        image_sizes = [
            sizes[((sizes > 0) & sizes.isfinite()).all(dim=1)]
            for rank_sizes in comm.all_gather(local_sizes)
            for sizes in rank_sizes
        ]
        if not len(sizes_wh := torch.cat(image_sizes)):
            return None
        # An image's boxes are alike, so this is Kish's effective size of a clustered sample.
        sample_size = len(sizes_wh) ** 2 / sum(len(sizes) ** 2 for sizes in image_sizes)
        self._has_mismatch = self._has_mismatch or self._is_shifted(sizes_wh, sample_size)
        return sizes_wh if self._has_mismatch else None

    def _is_shifted(self, sizes_wh: Tensor, sample_size: float) -> bool:
        deviation, mean = torch.std_mean(self._expected_log_sizes, dim=0, correction=0)
        threshold = (_MIN_STANDARD_ERRORS * deviation / sample_size**0.5).clamp(min=_MIN_LOG_RATIO)
        return bool(((sizes_wh.log().mean(dim=0) - mean).abs() > threshold).any())
