"""Running-mean centering of RoI features."""

import torch
from detectron2.utils import comm
from torch import Tensor, nn

_AVERAGING_WINDOW = 100  # iterations


class Centering(nn.Module):
    """Subtracts each channel's running mean from (R, C, ...) features.

    After a ReLU, the mean accounts for most of a feature's norm. SGD then overshoots along the
    mean, which deactivates units of the next layer, and converges slowly in all other directions.
    The batch mean is no substitute: with two images, subtracting it removes class information.
    """

    mean: Tensor
    steps: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled():
            self._update_mean(x.detach())
        return x - self.mean.view(-1, *[1] * (x.dim() - 2)).to(x.dtype)

    def _update_mean(self, x: Tensor) -> None:
        if x.shape[0] > 0:
            self.steps.add_(1)
            batch_mean = x.mean(dim=[0, *range(2, x.dim())], dtype=torch.float32)
            self.mean.lerp_(batch_mean, self.steps.clamp(max=_AVERAGING_WINDOW).reciprocal())
        if not torch.compiler.is_compiling():  # a graph's caller does this, outside CUDA graphs
            all_reduce_running_means(self)


def all_reduce_running_means(module: nn.Module) -> None:
    """Average the running mean of every `Centering` layer in `module` over the processes."""
    world_size = comm.get_world_size()
    if world_size > 1:
        for layer in module.modules():
            if isinstance(layer, Centering):
                torch.distributed.all_reduce(layer.mean.div_(world_size))
