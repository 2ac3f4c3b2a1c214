"""Skip pooling inside each RoI, and recurrent context from outside it. R: RoIs, C: channels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..layers import InputShapes, MaxPooler, build_box_branch

_HIDDEN_CHANNELS = 64  # per direction
_OUT_CHANNELS = 128


class FourDirectionIRNN(nn.Module):
    """ReLU RNNs with identity-initialized recurrences. Outputs right, left, down and up states."""

    def __init__(self, in_channels: int, hidden_channels: int) -> None:
        super().__init__()
        options: Any = {"nonlinearity": "relu", "batch_first": True, "bidirectional": True}
        self.row_rnn = nn.RNN(in_channels, hidden_channels, **options)
        self.column_rnn = nn.RNN(in_channels, hidden_channels, **options)
        for name, parameter in self.named_parameters():
            if "weight_hh" in name:
                nn.init.eye_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float().permute(0, 2, 3, 1)  # (N, H, W, C)
        with torch.autocast(x.device.type, enabled=False):  # the states can overflow float16
            rows = _scan_rows(self.row_rnn, x)
            columns = _scan_rows(self.column_rnn, x.transpose(1, 2)).transpose(1, 2)
        return torch.cat([rows, columns], dim=3).permute(0, 3, 1, 2)


def _scan_rows(rnn: nn.RNN, x: Tensor) -> Tensor:
    return rnn(x.flatten(0, 1))[0].unflatten(0, x.shape[:2])


class L2Rescale(nn.Module):
    """L2-normalizes each RoI's (C, size, size) features, and applies a learned channel scale."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.base_scale = size * math.sqrt(channels)  # gives a root mean square of 1

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=(1, 2, 3)) * (self.base_scale * self.weight[:, None, None])


class SkipPooler(nn.Module):
    """Pools each RoI from every feature map, and from the context of the last one."""

    def __init__(self, shapes: list[ShapeSpec], size: int) -> None:
        super().__init__()
        context_shape = ShapeSpec(channels=4 * _HIDDEN_CHANNELS, stride=shapes[-1].stride)
        self.context = nn.Sequential(
            FourDirectionIRNN(shapes[-1].channels, _HIDDEN_CHANNELS),
            FourDirectionIRNN(context_shape.channels, _HIDDEN_CHANNELS),
        )
        shapes = [*shapes, context_shape]
        self.poolers = nn.ModuleList(MaxPooler(size, shape) for shape in shapes)
        self.norms = nn.ModuleList(L2Rescale(shape.channels, size) for shape in shapes)
        channels = sum(shape.channels for shape in shapes)
        self.reduction = Conv2d(channels, _OUT_CHANNELS, 1, activation=nn.ReLU())

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        features = [*features, self.context(features[-1])]
        levels = zip(features, self.poolers, self.norms, strict=True)
        return self.reduction(torch.cat([norm(pool([x], boxes)) for x, pool, norm in levels], 1))


@ROI_HEADS_REGISTRY.register()
class IONROIHeads(StandardROIHeads):
    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shapes: InputShapes) -> dict[str, Any]:
        size = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        pooler = SkipPooler([input_shapes[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES], size)
        pooled_shape = ShapeSpec(channels=_OUT_CHANNELS, height=size, width=size)
        return build_box_branch(cfg, pooler, pooled_shape)
