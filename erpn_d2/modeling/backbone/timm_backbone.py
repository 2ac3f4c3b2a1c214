"""Backbones from timm."""

import functools
import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from ...checkpoint.migrations import add_identity_input_transform
from ...config import DEFAULTS
from .base import DEFAULT_FREEZE_AT, ImageNetBackbone, check_freeze_at
from .feature_cache import FeatureMaps
from .imagenet import IMAGENET_MEAN, IMAGENET_STD
from .vision_transformer import ViTFeatures, find_content_mask

# Constructor arguments that lift a transformer's restriction to one input size.
_DYNAMIC_SIZE_ARGUMENTS = {"dynamic_img_size": True, "strict_img_size": False}


@BACKBONE_REGISTRY.register()
class TimmTrunk(ImageNetBackbone):
    """A timm model with frozen batch norms.

    It outputs stride4, stride8 and so on. A model with one stride, such as a ViT, outputs blocks
    such as block12.
    """

    input_scale: Tensor
    input_shift: Tensor

    @configurable
    def __init__(
        self,
        *,
        name: str = DEFAULTS.TIMM.NAME,
        freeze_at: int = DEFAULT_FREEZE_AT,
        pixel_mean: Sequence[float] = IMAGENET_MEAN,
        pixel_std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        """
        Args:
            name: a timm architecture, optionally with the tag of its weights.
            freeze_at: from 0 to 5; 5 freezes everything. As in a ResNet, the layers up to the
                feature map of stride `2**freeze_at` are frozen. In a ViT, 1 freezes the
                embeddings, and each further step a quarter of the blocks.
            pixel_mean, pixel_std: the detector's normalization. The input is converted from it to
                the one that the pretrained weights expect.
        """
        from timm.utils import freeze  # the import takes seconds, and most users never need it

        super().__init__()
        check_freeze_at(freeze_at)
        self.pretrained_name = name
        self._pixel_statistics = tuple(pixel_mean), tuple(pixel_std)
        self.body: Any = _build_feature_extractor(name)
        # timm's norm layers may include an activation, which only timm's conversion preserves.
        freeze(self.body)
        self.body.requires_grad_(freeze_at < 5)
        self.register_buffer("input_scale", torch.ones(3, 1, 1))
        self.register_buffer("input_shift", torch.zeros(3, 1, 1))
        self.register_load_state_dict_pre_hook(add_identity_input_transform)

        levels = _describe_levels(self.body)
        self._level_indices = {key: level["position"] for key, level in levels.items()}
        self._out_features = list(levels)
        self._out_feature_channels = {key: level["num_chs"] for key, level in levels.items()}
        self._out_feature_strides = {key: level["reduction"] for key, level in levels.items()}
        self._freeze_stages(freeze_at)
        self.to(memory_format=torch.channels_last)
        self._size_divisibility = self._find_size_divisibility()

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> dict[str, Any]:
        return {
            "name": cfg.MODEL.TIMM.NAME,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    @property
    def size_divisibility(self) -> int:
        return self._size_divisibility

    def get_pretrained_module(self) -> nn.Module:
        return self.body

    def get_default_weights(self) -> str:
        import timm

        tag = getattr(timm.get_pretrained_cfg(self.pretrained_name), "tag", None)
        return f"{self.pretrained_name.partition('.')[0]}.{tag}" if tag else self.pretrained_name

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        self.body.train(mode and not self.is_frozen())  # stochastic depth would be cached
        return self

    def extract_features(self, images: Tensor) -> FeatureMaps:
        x = torch.addcmul(self.input_shift, images, self.input_scale)
        x = x.contiguous(memory_format=torch.channels_last)
        if isinstance(self.body, ViTFeatures):
            feature_maps = self.body(x, find_content_mask(images, self.body.stride))
        else:
            feature_maps = self.body(x)
        is_nhwc = getattr(self.body, "output_fmt", None) == "NHWC"
        return {
            name: feature_maps[index].permute(0, 3, 1, 2) if is_nhwc else feature_maps[index]
            for name, index in self._level_indices.items()
        }

    def crop_padding(self, image: Tensor) -> Tensor:
        if not isinstance(self.body, ViTFeatures):
            return image
        mask = find_content_mask(image, stride := self.body.stride)[0, 0]
        return image[..., : stride * int(mask[:, 0].sum()), : stride * int(mask[0].sum())]

    def convert_classifier_weights(
        self, weights: dict[str, Tensor], source: str
    ) -> dict[str, Tensor]:
        classifier = _build_meta_classifier(self.pretrained_name)
        # It renames old keys, and resizes the patch embedding.
        if convert := getattr(
            sys.modules[type(classifier).__module__], "checkpoint_filter_fn", None
        ):
            weights = convert(weights, classifier)
        classifier_keys = {*classifier.state_dict(), *dict(classifier.named_buffers())}
        # `features_only` flattens some containers, which turns dots in keys into underscores.
        keys_by_flat_key = {
            _flatten_key(key.removeprefix("model.")): f"body.{key}"
            for key in self.body.state_dict()
        }
        converted = {
            keys_by_flat_key.get(_flatten_key(key), key): tensor
            for key, tensor in weights.items()
            if _flatten_key(key) in keys_by_flat_key or key not in classifier_keys
        }
        return converted | self._compute_input_transform(source)

    def get_pretrained_state(self) -> dict[str, Tensor]:
        transform = {"input_scale": self.input_scale, "input_shift": self.input_shift}
        return self.body.state_dict(prefix="body.") | transform

    def _compute_input_transform(self, source: str) -> dict[str, Tensor]:
        """Look up the normalization of the weights named `source`, or else of `name`."""
        import timm

        source = source.removeprefix("timm/")
        settings: Any = timm.get_pretrained_cfg(
            source if source in timm.list_pretrained() else self.pretrained_name
        )
        mean, std = (255 * torch.tensor(x).view(3, 1, 1) for x in (settings.mean, settings.std))
        pixel_mean, pixel_std = (torch.tensor(x).view(3, 1, 1) for x in self._pixel_statistics)
        return {"input_scale": pixel_std / std, "input_shift": (pixel_mean - mean) / std}

    @torch.no_grad()
    def _find_size_divisibility(self) -> int:
        """Return the largest stride or, for attention with fixed windows, the pretraining size."""
        strides = self._out_feature_strides
        stride = max(strides.values())
        if isinstance(self.body, ViTFeatures):
            return stride
        pretraining_size = self.body.pretrained_cfg["input_size"][-1]
        for divisor, multiples in (stride, (4, 5)), (pretraining_size, (1, 2)):
            size = [divisor * multiple for multiple in multiples]
            with suppress(AssertionError, RuntimeError):  # how timm rejects a size
                self.body.eval()
                features = self.extract_features(torch.zeros(1, 3, *size))
                self.body.train()
                if all([n * strides[k] for n in x.shape[2:]] == size for k, x in features.items()):
                    return divisor
        raise ValueError(
            f"MODEL.TIMM.NAME {self.pretrained_name} cannot be a backbone: it has a fixed input "
            "size, or its feature maps are not aligned with the image."
        )

    def _freeze_stages(self, freeze_at: int) -> None:
        if not freeze_at:
            return
        levels = [] if isinstance(self.body, ViTFeatures) else self.body.feature_info.get_dicts()
        if not levels or levels[0]["reduction"] == levels[-1]["reduction"]:
            block_count = len(getattr(getattr(self.body, "model", None), "blocks", ()))
            frozen_count = block_count * (freeze_at - 1) // 4
            last_name = f"blocks.{frozen_count - 1}" if frozen_count else "patch_embed"
        elif frozen_levels := [level for level in levels if level["reduction"] <= 2**freeze_at]:
            last_name = frozen_levels[-1]["module"]
        else:
            return
        modules = {
            _flatten_key(name.removeprefix("model.")): module
            for name, module in self.body.named_modules()
        }
        if last_module := modules.get(_flatten_key(last_name)):
            for module in modules.values():
                for parameter in module.parameters(recurse=module is last_module):
                    parameter.requires_grad_(False)
                if module is last_module:
                    break


def _build_meta_classifier(name: str) -> Any:
    """Build the whole classifier without storage, for its class and its keys."""
    import timm

    with torch.device("meta"):
        return timm.create_model(name, **_select_arguments(name))


@functools.cache  # it builds a model
def _select_arguments(name: str) -> dict[str, Any]:
    """Return the constructor arguments for any input size and for power-of-two strides."""
    import timm

    with torch.device("meta"):
        model: Any = timm.create_model(name)
    parameters = {
        parameter for cls in type(model).__mro__ for parameter in inspect.signature(cls).parameters
    }
    arguments: dict[str, Any] = {
        k: v for k, v in _DYNAMIC_SIZE_ARGUMENTS.items() if k in parameters
    }
    if "dynamic_img_size" in arguments and getattr(model.patch_embed, "patch_size", ()) == (14, 14):
        arguments["patch_size"] = 16
    return arguments


def _build_feature_extractor(name: str) -> nn.Module:
    import timm
    from timm.models import VisionTransformer

    if not timm.is_model(name):
        raise ValueError(f"MODEL.TIMM.NAME must be a timm architecture, got {name!r}")
    try:
        classifier, arguments = _build_meta_classifier(name), _select_arguments(name)
        if type(classifier) is VisionTransformer and hasattr(classifier.patch_embed, "norm"):
            model: Any = timm.create_model(name, num_classes=0, **arguments)
            model.attn_pool, model.fc_norm = None, nn.Identity()  # they only feed the classifier
            return ViTFeatures(model)
        return timm.create_model(name, features_only=True, **arguments)
    except RuntimeError as error:  # an unknown tag, or no `features_only`
        raise ValueError(f"MODEL.TIMM.NAME {name} cannot be a backbone: {error}") from None


def _describe_levels(body: Any) -> dict[str, dict[str, Any]]:
    """Return each output's "position" in the list that `body` returns, its channels and stride."""
    if isinstance(body, ViTFeatures):
        shape = {"num_chs": body.model.embed_dim, "reduction": body.stride}
        return {f"block{depth}": {"position": i, **shape} for i, depth in enumerate(body.depths)}
    levels = [{**level, "position": i} for i, level in enumerate(body.feature_info.get_dicts())]
    if len(levels) > 1 and levels[0]["reduction"] == levels[-1]["reduction"]:
        return {f"block{level['index'] + 1}": level for level in reversed(levels)}
    return {f"stride{level['reduction']}": level for level in levels if level["reduction"] >= 4}


def _flatten_key(key: str) -> str:
    return key.replace(".", "_")
