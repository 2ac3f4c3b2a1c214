"""The dense head, which predicts an objectness logit and box deltas for every anchor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import RPN_HEAD_REGISTRY
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor, nn

from ...checkpoint.migrations import restore_instance_norms
from ...config import DEFAULTS, to_kwargs
from ...layers.installation import install_winograd_convs
from ...utils.checks import check_range, get_choice
from ..backbone.blocks import NORM_NAMES, build_norm
from .anchors import CELL_COUNT, get_cell_indices

RELU_OFFSET = 10.0  # keeps the hidden units of a refitted head in the ReLU's linear range


@RPN_HEAD_REGISTRY.register()
class ERPNHead(StandardRPNHead):
    """`StandardRPNHead`, optionally with separate predictors for each cell of a 2x2 window.

    The cells have different anchor shapes, but a convolution is translation equivariant, so a
    shared predictor cannot know which shapes it is predicting for.

    Attributes:
        is_linear: whether `adapt` has written a linear map into the weights.
    """

    @configurable
    def __init__(
        self,
        *,
        in_channels: int,
        num_anchors: int,
        box_dim: int = 4,
        conv_dims: Sequence[int] = (-1,),
        per_cell: bool = DEFAULTS.ERPN.HEAD.PER_CELL,
        prior: float = DEFAULTS.ERPN.HEAD.PRIOR,
        normalize: bool = DEFAULTS.ERPN.HEAD.NORMALIZE,
        norm: str = DEFAULTS.ERPN.HEAD.NORM,
    ) -> None:
        """
        Args:
            in_channels, num_anchors, box_dim, conv_dims: as in `StandardRPNHead`.
            per_cell: whether each cell has separate predictors.
            prior: the initial objectness probability, in (0, 0.5].
            normalize: whether the hidden convolutions have a norm.
            norm: which one, as in `DFPN`.
        """
        get_choice("MODEL.ERPN.HEAD.NORM", norm, NORM_NAMES)
        check_range("MODEL.ERPN.HEAD.PRIOR", prior, 0, 0.5, above=True)
        super().__init__(
            in_channels=in_channels,
            num_anchors=num_anchors * (CELL_COUNT if per_cell else 1),
            box_dim=box_dim,
            conv_dims=conv_dims,
        )
        self.num_anchors = num_anchors
        self.per_cell = per_cell
        self.hidden_channels = self.objectness_logits.in_channels
        self.is_linear, self._prior_logit = False, math.log(prior / (1 - prior))
        nn.init.constant_(self.objectness_logits.bias, self._prior_logit)
        for layer in list(self.conv.modules()):
            if normalize and isinstance(layer, Conv2d):
                layer.norm = build_norm(norm, layer.out_channels)
        self.register_load_state_dict_pre_hook(restore_instance_norms)
        install_winograd_convs(self)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        return {**super().from_config(cfg, input_shape), **to_kwargs(cfg.MODEL.ERPN.HEAD)}

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (bias := state.get(f"{prefix}anchor_deltas.bias")) is not None:
            self.is_linear = bool((bias == -RELU_OFFSET).all())
        super()._load_from_state_dict(state, prefix, *args)

    @torch.no_grad()
    def reset_linear_map(self) -> None:
        """Reinitialize a linear head for training: a batch norm would remove its offset."""
        generator = torch.Generator().manual_seed(0)  # the same weights in every process
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                layer.weight.copy_(0.01 * torch.randn(layer.weight.shape, generator=generator))
                layer.bias.fill_(self._prior_logit if layer is self.objectness_logits else 0)
        self.is_linear = False

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return self.predict([self.conv(feature_map) for feature_map in features])

    def predict(self, hidden_features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """
        Args:
            hidden_features: the (N, hidden_channels, H, W) output of `self.conv` for each level.

        Returns:
            For each level, (N, num_anchors, H, W) logits and (N, num_anchors * 4, H, W) deltas.
        """
        logits, deltas = [], []
        for hidden in hidden_features:
            cell_indices = get_cell_indices(hidden.shape[2], hidden.shape[3], hidden.device)
            cell_indices = cell_indices[None, :, :, None, None]
            logits.append(self._gather_cell_outputs(self.objectness_logits(hidden), cell_indices))
            deltas.append(self._gather_cell_outputs(self.anchor_deltas(hidden), cell_indices))
        return logits, deltas

    def _gather_cell_outputs(self, output: Tensor, cell_indices: Tensor) -> Tensor:
        """Keep, at each position, the channels of the predictor for that position's cell."""
        if not self.per_cell:
            return output
        image_count, channels, height, width = output.shape
        by_cell = output.permute(0, 2, 3, 1).reshape(image_count, height, width, CELL_COUNT, -1)
        indices = cell_indices.expand(image_count, -1, -1, -1, channels // CELL_COUNT)
        return by_cell.gather(3, indices).squeeze(3).permute(0, 3, 1, 2)
