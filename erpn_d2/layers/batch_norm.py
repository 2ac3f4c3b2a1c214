"""Batch normalization for small batches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm2d):
    """`BatchNorm2d` that accepts one value per channel, and trains with one kernel launch.

    It does not count `num_batches_tracked`, which only a `momentum` of None needs.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.momentum is None:
            return super().forward(x)
        statistics = self.running_mean, self.running_var
        if x.numel() == self.num_features:  # a tiny image's coarsest level has no variance
            return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        parameters = self.weight, self.bias
        return torch.native_batch_norm(x, *parameters, *statistics, True, self.momentum, self.eps)[
            0
        ]
