"""Instance normalization for channels-last feature maps."""

from typing import Any

import torch
from torch import Tensor, nn

from .cpu.instance_norm import instance_norm


class InstanceNorm(nn.GroupNorm):
    """Group norm with one group per channel, for (N, C, H, W) inputs.

    With several channels per group, their means diverge and dominate the spatial variation.

    Attributes:
        groups: `num_groups` as a scalar buffer, so that a checkpoint restores it. With 0 the
            layer applies only its affine transform.
    """

    groups: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)
        self.register_buffer("groups", torch.tensor(channels))

    def reset_to_identity(self) -> None:
        """Disable the normalization, and set the weight to 1 and the bias to 0."""
        self.num_groups = 0
        self.groups.zero_()
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        if not self.num_groups:
            return torch.addcmul(self.bias[:, None, None], x, self.weight[:, None, None])
        if torch.compiler.is_compiling() and self.num_groups == self.num_channels:
            # The decomposition of group_norm would not preserve the channels-last layout.
            variance, mean = torch.var_mean(x.float(), dim=(2, 3), correction=0, keepdim=True)
            scale = self.weight[:, None, None] * (variance + self.eps).rsqrt()
            return ((x - mean) * scale + self.bias[:, None, None]).to(x.dtype)
        if x.is_cpu and self.num_groups == self.num_channels:
            if not torch.jit.is_tracing() and x.shape[2:].numel() > 1:
                return instance_norm(x, self.weight, self.bias, self.eps)
            x = x - x.mean(dim=(2, 3), keepdim=True)  # group_norm alone would lose precision
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # `forward` reads a Python int, because reading the buffer would synchronize.
        self.num_groups = int(state_dict.get(f"{prefix}groups", self.num_groups))
        super()._load_from_state_dict(state_dict, prefix, *args)
