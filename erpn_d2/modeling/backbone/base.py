"""The base class of the pretrained backbones."""

import functools
import itertools
from typing import Any, Literal

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn

from ...utils.checks import check_int_range
from .feature_cache import FeatureCache, FeatureMaps, hash_tensors
from .imagenet import (
    BOTTOM_UP_PREFIX,
    CLASSIFIER_PREFIX,
    SCHEME,
    SOURCE_KEY,
    read_classifier_weights,
)

DEFAULT_FREEZE_AT = 2  # as in Detectron2

_FEATURES_VERSION = 1  # increase it if a backbone computes other features from the same weights


type CacheMode = Literal["never", "training", "always"]


def set_cache_mode(model: nn.Module, mode: CacheMode) -> None:
    """Set when a frozen backbone in `model` uses the feature cache, which rounds to float16."""
    for module in model.modules():
        if isinstance(module, ImageNetBackbone):
            module.cache_mode = mode


def check_freeze_at(freeze_at: int) -> None:
    check_int_range("MODEL.BACKBONE.FREEZE_AT", freeze_at, 0, 5)


class ImageNetBackbone(Backbone):
    """A backbone that loads `imagenet:` weights, and raises if a checkpoint lacks a parameter.

    If it is frozen, it caches its features when it trains eagerly on a CPU.

    Attributes:
        pretrained_name: the architecture, if the shapes of the weights do not determine it.
        cache_mode: when to use the feature cache; see `set_cache_mode`.
    """

    pretrained_name = ""
    cache_mode: CacheMode = "training"
    _feature_cache: FeatureCache | None = None
    _weights_digest: tuple[Any, str] = None, ""  # the tensors' versions, and their digest

    def extract_features(self, images: Tensor) -> FeatureMaps:
        """Run the pretrained layers on (N, 3, H, W) normalized images."""
        raise NotImplementedError

    def crop_padding(self, image: Tensor) -> Tensor:
        """Remove the padding of a (1, 3, H, W) image, if the features do not depend on it."""
        return image

    def get_pretrained_module(self) -> nn.Module:
        """Return the module that contains the pretrained parameters, and no others."""
        return self

    def get_pretrained_state(self) -> dict[str, Tensor]:
        """Return the part of the state_dict that `extract_features` depends on."""
        return self.state_dict()

    def convert_classifier_weights(
        self, weights: dict[str, Tensor], source: str
    ) -> dict[str, Tensor]:
        """Convert a classifier's state_dict to this module's. `source` is its name or file."""
        return weights

    def get_default_weights(self) -> str:
        """Return the name that `imagenet:` alone stands for; "" if there is none."""
        return ""

    def is_frozen(self) -> bool:
        """Return whether training changes neither a pretrained parameter nor a statistic."""
        module = self.get_pretrained_module()
        return not any(p.requires_grad for p in module.parameters()) and not any(
            isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm) for m in module.modules()
        )

    def forward(self, images: Tensor) -> FeatureMaps:
        if (
            not (torch.compiler.is_compiling() or torch.jit.is_tracing())
            and self.cache_mode in ("always", "training" if self.training else None)
            and type(images) is Tensor  # a subclass such as FakeTensor may have no data
            and images.is_cpu
            and not images.requires_grad
            and self.is_frozen()
        ):
            return self._get_cached_features(images)
        return self.extract_features(images)

    def _get_cached_features(self, images: Tensor) -> FeatureMaps:
        cache = self._feature_cache = self._feature_cache or FeatureCache()
        settings = f"{self._compute_weights_digest()} {torch.is_autocast_enabled('cpu')}"
        rows = []
        for padded_image in images.split(1):
            image = self.crop_padding(padded_image)
            compute = functools.partial(self._extract_nhwc_features, image)
            row = cache.get_or_compute(hash_tensors([image], settings), compute)
            bottom, right = (a - b for a, b in zip(images.shape[2:], image.shape[2:], strict=True))
            stride = self.size_divisibility or 1  # only a backbone with one stride crops
            padding = 0, 0, 0, right // stride, 0, bottom // stride
            rows.append({name: F.pad(x, padding) for name, x in row.items()})
        return {
            name: torch.cat([row[name] for row in rows]).permute(0, 3, 1, 2) for name in rows[0]
        }

    def _extract_nhwc_features(self, image: Tensor) -> FeatureMaps:
        return {name: x.permute(0, 2, 3, 1) for name, x in self.extract_features(image).items()}

    def _compute_weights_digest(self) -> str:
        module = self.get_pretrained_module()
        tensors = itertools.chain(module.parameters(), module.buffers())
        versions = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if versions != self._weights_digest[0]:
            settings = f"{_FEATURES_VERSION} {self.pretrained_name}"
            digest = hash_tensors(self.get_pretrained_state().values(), settings)
            self._weights_digest = versions, digest
        return self._weights_digest[1]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        pretrained_keys = set(self.get_pretrained_state())
        if SOURCE_KEY in state_dict:
            weights = self._extract_classifier_weights(state_dict)
            self._check_imagenet_weights(weights)
            state_dict.update({prefix + name: tensor for name, tensor in weights.items()})
        missing = [
            name
            for name, _ in self.named_parameters()
            if name in pretrained_keys and prefix + name not in state_dict
        ]
        if missing:
            raise ValueError(
                f"The checkpoint does not match {type(self).__name__}: {len(missing)} parameters "
                f"are missing or have a different shape, including {prefix}{missing[0]}. Use the "
                f"config that it was trained with, or load an ImageNet classifier as {SCHEME}FILE."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _extract_classifier_weights(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Remove what `ImageNetHandler` wrote from `state_dict`, and return it converted."""
        source = bytes(state_dict.pop(SOURCE_KEY).tolist()).decode()
        weights = {
            key.removeprefix(CLASSIFIER_PREFIX): state_dict.pop(key)
            for key in list(state_dict)
            if key.startswith(CLASSIFIER_PREFIX)
        }
        if weights:  # the copy for Detectron2's ResNet
            for key in [key for key in state_dict if key.startswith(BOTTOM_UP_PREFIX)]:
                del state_dict[key]
        elif source := source or self.get_default_weights():
            weights = read_classifier_weights(source)
        else:
            raise ValueError(f"{type(self).__name__} needs a name after {SCHEME} in its weights.")
        return self.convert_classifier_weights(weights, source)

    def _check_imagenet_weights(self, weights: dict[str, Tensor]) -> None:
        expected_shapes = {
            key: tuple(tensor.shape)
            for key, tensor in self.get_pretrained_state().items()
            if "num_batches_tracked" not in key
        }
        mismatches = [f"unexpected key {key}" for key in weights if key not in expected_shapes]
        for key, expected_shape in expected_shapes.items():
            if key not in weights:
                mismatches.append(f"missing key {key}")
            elif (shape := tuple(weights[key].shape)) != expected_shape:
                mismatches.append(f"{key} has shape {shape}, expected {expected_shape}")
        if mismatches:
            raise ValueError(
                f"The ImageNet weights do not match {type(self).__name__} in {len(mismatches)} "
                f"tensors: {'; '.join(mismatches[:3])}"
            )
