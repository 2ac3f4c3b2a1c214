"""The interface that YAML and lazy configs share."""

import difflib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from detectron2.data.transforms import Augmentation
from torch import nn

from ..checkpoint.safe_loading import iter_config_items
from ..d2_compat import COLOR_FORMATS
from ..data.slicing import Slicing
from ..modeling import RCNNWithProposals
from ..modeling.meta_arch.compilation import warn_not_compiled
from ..modeling.roi_heads.pooling import register_contiguous_keypoint_hook
from .settings import Setting, Settings


class ConfigAdapter(Settings):
    """A Detectron2 config with typed settings, and builders for the objects that it describes.

    Attributes:
        cfg: the `CfgNode` or `DictConfig`.
        keys: the dotted config key of each setting that this kind of config has.
        explicit_settings: the settings that the user gave, which auto-configuration keeps.
        slicing: how images are sliced. A run stores it in `run.json`, not in the config.
    """

    __slots__ = ("cfg", "explicit_settings", "keys", "slicing")

    def __init__(self, cfg: Any, keys: dict[Setting[Any], str]) -> None:
        self.cfg = cfg
        self.keys = keys
        self.slicing: Slicing | None = None
        self.explicit_settings: set[Setting[Any]] = set()

    def set_default[T](self, setting: Setting[T], value: T) -> None:
        """Set `setting` to `value`, unless the user gave it."""
        if setting not in self.explicit_settings:
            self.set_value(setting, value)

    def merge_overrides(self, overrides: Sequence[Any]) -> set[Setting[Any]]:
        """Apply command-line overrides, and mark the settings that they touch as explicit.

        Args:
            overrides: `KEY VALUE` pairs for a YAML config; `key=value` strings for a lazy one.
        Returns:
            The settings that the overrides touch.
        """
        settings = self._find_settings(self._merge_overrides([str(token) for token in overrides]))
        self.explicit_settings |= settings
        return settings

    def _find_settings(self, keys: Iterable[str]) -> set[Setting[Any]]:
        """Return the settings whose key equals, contains or lies inside one of `keys`."""
        return {
            setting
            for key in keys
            for setting, setting_key in self.keys.items()
            if f"{setting_key}.".startswith(f"{key}.") or key.startswith(f"{setting_key}.")
        }

    def build_model(self) -> nn.Module:
        """Build the model on `self.device`. A two-stage detector also outputs its proposals."""
        if self.image_format not in (None, *COLOR_FORMATS):
            raise ValueError(
                f"{self.keys[Settings.image_format]} must be one of {', '.join(COLOR_FORMATS)}, "
                f"got {self.image_format}. Grayscale images are read as three equal channels."
            )
        model = self._build_model().to(self.device)
        if self.compile and not isinstance(model, RCNNWithProposals):
            warn_not_compiled(type(model).__name__)
        register_contiguous_keypoint_hook(model)
        # The plugin's modules are channels-last already; this converts Detectron2's built-in ones.
        return nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)

    @abstractmethod
    def set_class_counts(self, class_count: int) -> None:
        """Set every key of `find_class_count_keys`, because a custom model may read any of them."""

    @abstractmethod
    def supports_slicing(self) -> bool:
        """Return whether the model detects only boxes, from the images of a `DatasetMapper`."""

    @abstractmethod
    def _merge_overrides(self, overrides: list[str]) -> list[str]:
        """Apply the overrides, and return their keys."""

    @abstractmethod
    def _build_model(self) -> nn.Module: ...

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    @abstractmethod
    def build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any: ...

    @abstractmethod
    def get_train_loader_call(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Return the function that builds the training loader, and its keyword arguments."""

    @abstractmethod
    def build_test_loader(self, dataset_name: str) -> Any: ...

    @abstractmethod
    def build_test_augmentations(self) -> list[Augmentation]: ...

    @abstractmethod
    def dump(self) -> str:
        """Serialize to plain YAML, which `open_stored_config` and Detectron2's scripts read.

        The compile key is omitted unless it is true: runs and comparisons store this text or its
        digest, and compare it when they resume.
        """


def find_class_count_keys(model_tree: Any) -> list[str]:
    """Return the dotted keys of the object class counts in a config's model section."""
    return [
        key
        for key, value in iter_config_items(model_tree, "The config")
        if key.lower().split(".")[-1] == "num_classes"
        and isinstance(value, int)  # not an interpolation
        and "sem_seg_head" not in key.lower()
    ]


def create_unknown_key_error(key: str, known_keys: Iterable[str]) -> ValueError:
    """Create the error for a misspelled config key, with the closest known key."""
    matches = difflib.get_close_matches(key, list(known_keys), n=1)
    suggestion = f" Did you mean {matches[0]}?" if matches else ""
    return ValueError(f"Unknown config key {key}.{suggestion}")
