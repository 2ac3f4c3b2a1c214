"""The adapter for Detectron2's lazy configs."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetMapper, get_detection_dataset_dicts
from detectron2.data.transforms import Augmentation
from detectron2.layers import ShapeSpec
from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import LRMultiplier
from detectron2.utils.registry import locate
from fvcore.common.param_scheduler import CosineParamScheduler, MultiStepParamScheduler
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from ..checkpoint.safe_loading import check_targets, iter_config_items
from ..d2_compat import get_target_name
from ..modeling import RCNNWithProposals
from ..solver import ClippedAdamW
from .adapter import ConfigAdapter, create_unknown_key_error, find_class_count_keys
from .presets import PRESETS
from .recipe import ADAMW, COSINE_SCHEDULE
from .settings import ALL_SETTINGS, Setting, Settings

_REQUIRED_KEYS = (
    "model",
    "dataloader.train",
    "dataloader.test",
    "optimizer",
    "lr_multiplier",
    "train",
)
# Detectron2's built-in lazy configs omit these, so assigning to them adds the key.
_OVERRIDABLE_SETTINGS = (
    Settings.seed,
    Settings.weight_averaging,
    Settings.keep_best,
    Settings.jitter,
)
_CREATABLE_SETTINGS = *_OVERRIDABLE_SETTINGS, Settings.mask_format, Settings.compile
# These settings name the class of a node. Assigning to one copies the node of `_RECIPE_CONFIG`.
_NAMES_BY_TARGET: dict[Setting[Any], dict[Any, str]] = {
    Settings.optimizer: {torch.optim.SGD: "", ClippedAdamW: ADAMW},
    Settings.lr_schedule: {
        MultiStepParamScheduler: "WarmupMultiStepLR",
        CosineParamScheduler: COSINE_SCHEDULE,
    },
}
_RECIPE_CONFIG = PRESETS / "common" / "recipe.py"
_MILESTONE_RESOLUTION = 1000


class LazyAdapter(ConfigAdapter):
    """Wraps a `DictConfig`, which it modifies in place.

    Args:
        cfg: a config with the keys that `lazyconfig_train_net` expects.
        untrusted_path: the file that `cfg` was read from, if its `_target_` values must be
            checked before they are called.
    """

    __slots__ = ("_untrusted_path",)

    def __init__(self, cfg: DictConfig, untrusted_path: Path | None = None) -> None:
        super().__init__(cfg, {s: s.lazy_key for s in ALL_SETTINGS if s.lazy_key})
        self._untrusted_path = untrusted_path
        for key in _REQUIRED_KEYS:
            if not isinstance(self._select(key), DictConfig):
                raise ValueError(f"{untrusted_path or 'The lazy config'} has no {key} section.")
        if "num_classes" in cfg.model:  # one-stage detectors
            self.keys[Settings.num_classes] = "model.num_classes"
            self.keys[Settings.score_threshold] = "model.test_score_thresh"
            self.keys[Settings.detections_per_image] = "model.max_detections_per_image"
        if untrusted_path and "proposal_files" in (key.split(".")[-1] for key in self._list_keys()):
            raise ValueError(
                f"{untrusted_path} sets proposal_files, which Detectron2 unpickles. "
                "If you trust its author, pass --trust (trust=True)."
            )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Execute a Python config file."""
        return cls(LazyConfig.load(str(path)))

    @classmethod
    def from_tree(cls, tree: dict[str, Any], untrusted_path: Path | None) -> Self:
        """Load a dumped config."""
        try:
            return cls(OmegaConf.create(tree, flags={"allow_objects": True}), untrusted_path)
        except OmegaConfBaseException as error:
            raise ValueError(f"{untrusted_path or 'The lazy config'}: {error}") from None

    def get_value(self, setting: Setting[Any]) -> Any:
        if setting in _NAMES_BY_TARGET:
            name = self._select(f"{self.keys[setting]}._target_")
            target = self._locate_target(self.keys[setting])
            return _NAMES_BY_TARGET[setting].get(target, name and str(name))
        value = self._select(self.keys[setting]) if setting in self.keys else None
        if setting in (Settings.bottom_up_name, Settings.roi_heads_name) and value is not None:
            return getattr(value, "__name__", value).rpartition(".")[2]
        if setting == Settings.milestone_fractions and value is not None:
            end = self.cfg.lr_multiplier.scheduler.get("num_updates") or value[-1]
            return tuple(milestone / end for milestone in value if milestone < end)
        return tuple(value) if isinstance(value, ListConfig) else value

    def set_value(self, setting: Setting[Any], value: Any) -> None:
        current = self.get_value(setting)
        is_creatable = setting in _CREATABLE_SETTINGS or (
            setting == Settings.filter_empty
            and self._locate_target("dataloader.train.dataset") is get_detection_dataset_dicts
        )
        if current is None and not is_creatable:
            return
        if setting in _NAMES_BY_TARGET:
            if value == current:
                return
            value = self._get_recipe_node(self.keys[setting])
        if setting == Settings.roi_heads_name:
            value = f"erpn_d2.modeling.{value}"
        if setting == Settings.milestone_fractions:
            if value == current or len(value) != len(current):
                return
            value = [round(fraction * _MILESTONE_RESOLUTION) for fraction in (*value, 1)]
            self.cfg.lr_multiplier.scheduler.pop("num_updates", None)
        OmegaConf.update(self.cfg, self.keys[setting], value, merge=False)

    def set_class_counts(self, class_count: int) -> None:
        for key in find_class_count_keys(OmegaConf.to_container(self.cfg.model)):
            OmegaConf.update(self.cfg.model, key, class_count)
        self.num_classes = class_count  # it may refer to a key outside the model

    def supports_slicing(self) -> bool:
        is_builtin_mapper = self._locate_target("dataloader.train.mapper") is DatasetMapper
        is_detector = self.num_classes is not None and self.min_size_test is not None
        return is_builtin_mapper and is_detector and not (self.mask_on or self.keypoint_on)

    @staticmethod
    def _get_recipe_node(key: str) -> DictConfig:
        return OmegaConf.select(LazyConfig.load(str(_RECIPE_CONFIG)), key)

    def _select(self, key: str) -> Any:
        return OmegaConf.select(self.cfg, key, default=None, throw_on_resolution_failure=False)

    def _list_keys(self) -> list[str]:
        return [key for key, _ in iter_config_items(OmegaConf.to_container(self.cfg), "The config")]

    def _merge_overrides(self, overrides: list[str]) -> list[str]:
        keys = [override.partition("=")[0] for override in overrides]
        for key, override in zip(keys, overrides, strict=True):
            if "=" not in override:
                raise ValueError(f"A lazy config takes overrides as key=value, got {override}")
            known_keys = [*self._list_keys(), *(self.keys[s] for s in _OVERRIDABLE_SETTINGS)]
            if key not in known_keys and not self._is_target_argument(key):
                raise create_unknown_key_error(key, known_keys)
            try:
                LazyConfig.apply_overrides(self.cfg, [override])
            except (HydraException, OmegaConfBaseException) as error:
                raise ValueError(f"Cannot apply the override {override}: {error}") from None
            if "_target_" in override:
                self._remove_stale_arguments(key.removesuffix("._target_"), known_keys)
        return keys

    def _remove_stale_arguments(self, node_key: str, previous_keys: list[str]) -> None:
        """Overrides are merged, which would pass the previous target's arguments to a new one."""
        node = self._select(node_key)
        if isinstance(node, DictConfig) and "_target_" in node:
            for name in set(node) - {"_target_"}:
                key = f"{node_key}.{name!s}"
                if key in previous_keys and not self._is_target_argument(key):
                    del node[name]

    def _is_target_argument(self, key: str) -> bool:
        """Return whether the `_target_` beside `key` accepts an argument of that name."""
        parent_key, _, name = key.rpartition(".")
        target = self._locate_target(parent_key)
        if target is None:
            return False
        # A constructor may pass **kwargs on to its base class.
        parameters = inspect.signature(target).parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def _locate_target(self, node_key: str) -> Any:
        target = self._select(f"{node_key}._target_")
        if target is not None and self._untrusted_path:
            check_targets({"_target_": target}, self._untrusted_path)
        try:
            return locate(target) if isinstance(target, str) else target
        except ImportError:
            raise ValueError(f"{node_key}._target_ cannot be imported: {target!r}") from None

    def _instantiate(self, key: str, **replacements: Any) -> Any:
        """Instantiate the node at `key`, with some of its arguments replaced."""
        try:
            node = self._select(key)
            if self._untrusted_path:
                check_targets(node, self._untrusted_path)
            return instantiate({**node, **replacements} if replacements else node)
        except (TypeError, OmegaConfBaseException) as error:
            raise ValueError(f"Cannot build {key}: {error}") from error

    def _build_model(self) -> nn.Module:
        target = self._locate_target("model")
        if target is GeneralizedRCNN:
            return self._instantiate("model", _target_=RCNNWithProposals)
        if isinstance(target, type) and issubclass(target, RCNNWithProposals):
            return self._instantiate("model")
        config = copy.deepcopy(self)
        config.cfg.model.pop("compile", None)  # no other meta-architecture has this argument
        return config._instantiate("model")

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        parameters = self._instantiate("optimizer.params", model=model)
        optimizer = self._instantiate("optimizer", params=parameters)
        for group in optimizer.param_groups:  # a checkpoint with OmegaConf lists would not load
            group.update({k: tuple(v) for k, v in group.items() if isinstance(v, ListConfig)})
        return optimizer

    def build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return LRMultiplier(optimizer, self._instantiate("lr_multiplier"), self.max_iter)

    def get_train_loader_call(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        kwargs = self._instantiate("dataloader.train", _target_=dict)
        return self._locate_target("dataloader.train"), kwargs

    def build_test_loader(self, dataset_name: str) -> Any:
        config = copy.deepcopy(self)
        config.test_datasets = dataset_name
        return config._instantiate("dataloader.test")

    def build_test_augmentations(self) -> list[Augmentation]:
        return list(self._instantiate("dataloader.test.mapper.augmentations"))

    def dump(self) -> str:
        tree = _to_plain_values(OmegaConf.to_container(self.cfg), "")
        if not self.compile:
            tree["model"].pop("compile", None)
        return yaml.safe_dump(tree, default_flow_style=None)


def _to_plain_values(value: Any, key: str) -> Any:
    """Replace the classes and functions in a config tree with their import paths."""
    if isinstance(value, ShapeSpec):
        shape: Any = value  # a named tuple in Detectron2 0.6, a dataclass on its main branch
        fields = shape._asdict() if hasattr(shape, "_asdict") else dataclasses.asdict(shape)
        value = {"_target_": ShapeSpec, **fields}
    if isinstance(value, dict):
        return {name: _to_plain_values(child, f"{key}.{name}") for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_values(child, f"{key}.{index}") for index, child in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    is_defined_in_config = "_cfg_loader" in str(getattr(value, "__module__", ""))
    if key.endswith("._target_") and hasattr(value, "__qualname__") and not is_defined_in_config:
        name = get_target_name(value)
        if "<" not in name and not name.startswith("builtins."):  # <lambda>, <locals>
            return name
    raise ValueError(
        f"A run directory cannot store {key[1:]} = {value!r}. Use plain values, or a LazyCall of "
        "an importable class or function."
    )
