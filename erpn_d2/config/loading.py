"""Loading YAML and lazy configs as a `ConfigAdapter`."""

import copy
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from omegaconf import DictConfig

from ..checkpoint.safe_loading import read_yaml
from ..utils.files import PathLike
from .adapter import ConfigAdapter
from .lazy_adapter import LazyAdapter
from .presets import DEFAULT_PRESET, find_config, is_builtin_config
from .settings import Setting, Settings
from .yacs_adapter import YacsAdapter

type ConfigSource = PathLike | CfgNode | DictConfig | ConfigAdapter | None

_SIZE_SETTINGS: set[Setting] = {Settings.min_size_train, Settings.min_size_test}
# The lazy presets lack these keys, so a lazy config that has one sets it.
_RECIPE_SETTINGS: set[Setting] = {
    Settings.backbone_multiplier,
    Settings.weight_averaging,
    Settings.keep_best,
    Settings.jitter,
}
# If one setting of a group differs from the preset, the others were probably chosen to match it.
_COUPLED_SETTINGS: tuple[set[Setting], ...] = (
    {Settings.max_iter, Settings.batch_size, Settings.learning_rate},
    _SIZE_SETTINGS,
)


def load_config(source: ConfigSource = None, trust: bool = False) -> ConfigAdapter:
    """Load a config that the user supplied.

    Args:
        source: a YAML or Python file, the name of a preset or model zoo config, or a loaded
            config, which is copied. None: the default preset.
        trust: allow a dumped lazy config to call any `_target_`.
    """
    if isinstance(source, ConfigAdapter):
        return copy.deepcopy(source)
    if isinstance(source, CfgNode):
        return _infer_explicit_settings(YacsAdapter(source.clone()))
    if isinstance(source, DictConfig):
        return _infer_explicit_settings(LazyAdapter(source.copy()))
    path = find_config(DEFAULT_PRESET if source is None else source)
    if path.suffix == ".py":
        config = LazyAdapter.from_file(path)
        return config if is_builtin_config(path) else _infer_explicit_settings(config)
    if not is_builtin_config(path) and "model" in read_yaml(path):
        return _infer_explicit_settings(open_stored_config(path, trust))
    return YacsAdapter.from_file(path)


def open_stored_config(path: Path, trust: bool = False) -> ConfigAdapter:
    """Load a run's `config.yaml`, of either kind. Without `trust` it cannot execute code."""
    tree = read_yaml(path)
    if "model" in tree:
        return LazyAdapter.from_tree(tree, None if trust else path)
    return YacsAdapter.from_tree(tree, path)


def find_changed_settings(config: ConfigAdapter) -> set[Setting[Any]]:
    """Return the settings that `config` has, with another value than the default preset."""
    preset = YacsAdapter.from_file(DEFAULT_PRESET)
    return {
        setting
        for setting in config.keys
        if (value := config.get_value(setting)) != preset.get_value(setting)
        and (value is not None or setting in _SIZE_SETTINGS)
    }


def _infer_explicit_settings(config: ConfigAdapter) -> ConfigAdapter:
    """Mark what differs from the default preset as explicit; no file lists what the user set."""
    config.explicit_settings = find_changed_settings(config)
    if isinstance(config, LazyAdapter):
        config.explicit_settings |= {s for s in _RECIPE_SETTINGS if config.get_value(s) is not None}
    for group in _COUPLED_SETTINGS:
        if config.explicit_settings & group:
            config.explicit_settings |= group
    return config
