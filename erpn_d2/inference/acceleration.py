"""Optimizing a model for inference."""

import copy

from torch import nn

from ..layers.cpu.onednn import install_onednn_layers
from ..layers.fused_bn import fuse_conv_bn


def accelerate(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with frozen batch norms fused and oneDNN CPU kernels installed.

    Args:
        model: any Detectron2 model, or a submodule of one. It is not modified.

    Returns:
        A model in eval mode with the same inputs and, up to rounding, the same outputs. It cannot
        be trained or checkpointed.
    """
    inference_model = copy.deepcopy(model).eval().requires_grad_(False)
    fuse_conv_bn(inference_model)
    return install_onednn_layers(inference_model)
