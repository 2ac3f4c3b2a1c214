"""Replacing Detectron2's layers with faster equivalents that can be trained.

Each function modifies the descendants of a module in place. The module's state_dict keys,
parameter order and outputs (up to rounding) do not change.
"""

from detectron2.layers import Conv2d
from detectron2.modeling.backbone.resnet import BasicStem
from torch import nn

from .cpu.convolution import WinogradConv2d
from .fused_bn import FusedBNConv2d, has_frozen_bn
from .replacement import replace_modules
from .stem import PoolFirstStem


def install_winograd_convs(parent: nn.Module) -> None:
    """Replace each Detectron2 `Conv2d` under `parent` with a `WinogradConv2d`."""
    replace_modules(parent, lambda module: WinogradConv2d if type(module) is Conv2d else None)


def install_resnet_layers(resnet: nn.Module) -> None:
    """Install `PoolFirstStem`, and `FusedBNConv2d` for each convolution with a frozen norm."""
    replace_modules(resnet, _select_resnet_class)


def _select_resnet_class(module: nn.Module) -> type[nn.Module] | None:
    if type(module) is BasicStem:
        return PoolFirstStem
    return FusedBNConv2d if has_frozen_bn(module) else None
