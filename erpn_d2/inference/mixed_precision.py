"""Half-precision weights for inference under autocast."""

import torch
from detectron2.modeling import ResNet
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import nn

# These hold most of the weights, and are known not to disable autocast.
_AUTOCAST_MODULES = ResNet, FastRCNNConvFCHead


def cast_weights_to_half(model: nn.Module) -> None:
    """Cast weights to float16 in place, so that autocast does not cast them at every call.

    Afterwards `model` runs only under CUDA autocast.
    """
    for parent in model.modules():
        if not isinstance(parent, _AUTOCAST_MODULES):
            continue
        for layer in parent.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                for parameter in layer.parameters(recurse=False):
                    parameter.data = parameter.data.to(torch.float16)
