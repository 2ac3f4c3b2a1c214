"""Checking that a model is configured as its ImageNet weights require."""

from pathlib import Path
from typing import Any

from detectron2.modeling.backbone.resnet import BottleneckBlock, ResNet
from torch import Tensor, nn

from .base import ImageNetBackbone
from .imagenet import BOTTOM_UP_PREFIX, IMAGENET_MEAN, IMAGENET_STD, SCHEME, SOURCE_KEY
from .vgg import VGG16Trunk

_MAX_STD_RATIO = 3  # allows a dataset's own statistics, but not Caffe's 1


def check_imagenet_model(model: nn.Module, state_dict: dict[str, Tensor]) -> None:
    """If `state_dict` is from `ImageNetHandler`, raise ValueError where `model` would misuse it."""
    if SOURCE_KEY not in state_dict:
        return
    source = bytes(state_dict[SOURCE_KEY].tolist()).decode()
    for module in model.modules():
        if isinstance(module, ResNet) and not isinstance(module, ImageNetBackbone):
            _check_builtin_resnet(module, state_dict, source)
        # A file can hold Caffe's VGG-16. timm's backbones convert the input themselves.
        if isinstance(module, ResNet) or (
            isinstance(module, VGG16Trunk) and not Path(source).expanduser().is_file()
        ):
            _check_input(model, source)


def _check_builtin_resnet(resnet: nn.Module, state_dict: dict[str, Tensor], source: str) -> None:
    """Detectron2's checkpointer would load each of these with at most a warning."""
    for name, parameter in resnet.named_parameters():
        tensor = state_dict.get(BOTTOM_UP_PREFIX + name)
        if tensor is None or tensor.shape != parameter.shape:
            found = "none" if tensor is None else tuple(tensor.shape)
            raise ValueError(
                f"{SCHEME}{source} does not match the ResNet, whose {name} has shape "
                f"{tuple(parameter.shape)}; the weights have {found}. Check MODEL.RESNETS.DEPTH "
                "and MODEL.RESNETS.RES2_OUT_CHANNELS, which is 64 below depth 50 and otherwise 256."
            )
    if any(isinstance(m, BottleneckBlock) and m.conv1.stride != (1, 1) for m in resnet.modules()):
        raise ValueError(
            f"{SCHEME}{source} has torchvision's strides, but the ResNet has Caffe's. Set "
            "MODEL.RESNETS.STRIDE_IN_1X1 (stride_in_1x1) to False."
        )


def _check_input(model: Any, source: str) -> None:
    if not hasattr(model, "pixel_std"):
        return
    mean, std = model.pixel_mean.flatten().tolist(), model.pixel_std.flatten().tolist()
    expected_mean, expected_std = list(IMAGENET_MEAN), list(IMAGENET_STD)
    input_format = getattr(model, "input_format", None)
    has_bgr_mean = [round(value) for value in reversed(mean)] == list(map(round, expected_mean))
    has_similar_std = all(1 / _MAX_STD_RATIO < s / expected_std[0] < _MAX_STD_RATIO for s in std)
    if input_format not in (None, "RGB") or has_bgr_mean or not has_similar_std:
        raise ValueError(
            f"{SCHEME}{source} needs INPUT.FORMAT RGB, MODEL.PIXEL_MEAN {expected_mean} and "
            f"MODEL.PIXEL_STD {expected_std}; got {input_format}, "
            f"{[round(value, 3) for value in mean]} and {[round(value, 3) for value in std]}."
        )
