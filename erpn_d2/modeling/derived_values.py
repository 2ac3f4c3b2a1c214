"""Lazy config nodes that read a stride or a channel count from another module of the config.

`instantiate` builds each argument independently, and `${...}` can only copy a config value, so no
node can see what the backbone outputs. Each class here builds a temporary copy of a module and
evaluates to a plain number:

    L(FeatureChannels)(source={"module": "${model.backbone}"}, feature="dfpn")  # 128

The reference is wrapped in a dict because `instantiate` passes a dict without `_target_` on
unbuilt; the copy can then be built without advancing the random number generator. These are
classes because a stored config may not call functions.
"""

from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.layers import ShapeSpec
from omegaconf import DictConfig, OmegaConf

from ..utils.checks import get_choice

# Keyed by the resolved config, so that a model's nodes build one copy of the backbone.
_output_shape_cache: dict[str, dict[str, ShapeSpec]] = {}


class FeatureChannels:
    """The channel count of the output `feature` of the backbone in `source`."""

    def __new__(cls, *, source: DictConfig, feature: str) -> Any:
        return _get_feature_shape(source, feature).channels


class FeatureStride:
    """The stride of the output `feature` of the backbone in `source`."""

    def __new__(cls, *, source: DictConfig, feature: str) -> Any:
        return _get_feature_shape(source, feature).stride


class FeatureScale:
    """The `ROIPooler` scale, 1 / stride, of the output `feature` of the backbone in `source`."""

    def __new__(cls, *, source: DictConfig, feature: str) -> Any:
        return 1 / _get_feature_shape(source, feature).stride


class AnchorCount:
    """The number of anchors per position of the anchor generator in `source`."""

    def __new__(cls, *, source: DictConfig) -> Any:
        return _build_module(source).num_anchors[0]


class HiddenChannels:
    """The channel count of the hidden feature map of the `ERPNHead` in `source`."""

    def __new__(cls, *, source: DictConfig) -> Any:
        return _build_module(source).hidden_channels


class OutputChannels:
    """The output channel count of the box head in `source`."""

    def __new__(cls, *, source: DictConfig) -> Any:
        return _build_module(source).output_shape.channels


class OptionalValue:
    """The `${...}` in `source={"value": ...}`, or `default` if the key does not exist."""

    def __new__(cls, *, source: DictConfig, default: Any) -> Any:
        value = OmegaConf.select(source, "value", throw_on_resolution_failure=False)
        return default if value is None else value


def _get_module_config(source: DictConfig) -> Any:
    # This also excludes the result of a call, whose targets `safe_loading` has not checked.
    if not isinstance(source, DictConfig) or "module" not in source:
        raise ValueError(
            f'source must be a config node {{"module": "${{...}}"}}, got {type(source).__name__}'
        )
    return source.module


def _build_module(source: DictConfig) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return instantiate(_get_module_config(source))


def _get_feature_shape(source: DictConfig, feature: str) -> ShapeSpec:
    backbone = _get_module_config(source)
    if OmegaConf.is_config(backbone):
        key = repr(OmegaConf.to_container(backbone, resolve=True))
        if key not in _output_shape_cache:
            _output_shape_cache[key] = _build_module(source).output_shape()
        shapes = _output_shape_cache[key]
    else:  # a config may also hold a module that is already built
        shapes = _build_module(source).output_shape()
    return get_choice("The input feature", feature, shapes)
