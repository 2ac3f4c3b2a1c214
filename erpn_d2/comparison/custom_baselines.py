"""The baselines of `--baseline`: any Detectron2 model, with the input and the solver of ERPN."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..checkpoint.file_names import CONFIG_FILE
from ..checkpoint.safe_loading import check_targets
from ..config.adapter import ConfigAdapter
from ..config.loading import load_config
from ..config.presets import DEFAULT_PRESET, find_config
from ..config.settings import ALL_SETTINGS, Setting, Settings
from ..utils.files import PathLike
from .baselines import BASELINE_NAMES, SHARED_KEYS, copy_shared_keys

# These lie under `SHARED_KEYS`, but depend on the model or on its weights.
_MODEL_SETTINGS: tuple[Setting[Any], ...] = (
    Settings.image_format,
    Settings.mask_format,
    Settings.keypoint_sigmas,
    Settings.precise_bn_enabled,
    Settings.precise_bn_iterations,
)
_SHARED_SETTINGS = [
    setting
    for setting in ALL_SETTINGS
    if f"{setting.yacs_key}.".startswith(tuple(f"{key}." for key in SHARED_KEYS))
    and setting not in _MODEL_SETTINGS
]
_RUN_SUFFIX = r"(-equal-time|-\d[\d.e+-]*)?"  # of the directories of `TrainingSweep`
_RESERVED_NAME = re.compile(r"\..*|.*\.(json|html)", re.IGNORECASE)  # the output's own files


def resolve_baseline_paths(sources: Sequence[PathLike]) -> dict[str, Path]:
    """Return the config files by model name: the file's stem or, for a run's, its directory's."""
    if isinstance(sources, str | Path):
        raise TypeError(f"baselines must be a sequence of config files, got {sources!r}.")
    paths: dict[str, Path] = {}
    for source in sources:
        path = find_config(source)
        name = path.absolute().parent.name if path.name == CONFIG_FILE else path.stem
        with prefix_errors(path):
            _check_name(name, ["erpn", *BASELINE_NAMES, *paths])
        paths[name] = path
    return paths


def build_custom_baseline_config(
    path: Path, config: ConfigAdapter, class_count: int, trust: bool = False
) -> ConfigAdapter:
    """Load the model and the weights of `path`, with the input, solver and limits of `config`.

    Args:
        path: a YAML or lazy config.
        config: a YAML config of ERPN. It is not modified.
        trust: allow a lazy config to call any `_target_`.
    """
    baseline = load_config(path, trust)
    if isinstance(baseline.cfg, CfgNode):
        _copy_to_yaml_config(config, baseline)
    else:
        _copy_to_lazy_config(config, baseline)
        if not trust:  # its run directory is read back, which would fail only after training
            tree = yaml.safe_load(baseline.dump())
            del tree["dataloader"]["evaluator"]
            check_targets(tree, "The config")
    baseline.explicit_settings -= {*_SHARED_SETTINGS, Settings.test_worker_count}
    baseline.explicit_settings |= config.explicit_settings.intersection(_SHARED_SETTINGS)
    baseline.set_class_counts(class_count)
    return baseline


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Raise any error as a ValueError that names the baseline's config file."""
    try:
        yield
    except Exception as error:  # the user's config and model can raise anything
        is_descriptive = isinstance(error, ValueError | OSError)
        message = str(error) if is_descriptive else f"{type(error).__name__}: {error}"
        raise ValueError(f"--baseline {path}: {message.removeprefix(f'{path}: ')}") from error


def _check_name(name: str, other_names: Sequence[str]) -> None:
    has_collision = any(
        re.fullmatch(re.escape(prefix) + _RUN_SUFFIX, text, re.IGNORECASE)
        for other in other_names
        for prefix, text in ((name, other), (other, name))
    )
    if has_collision or not name or _RESERVED_NAME.fullmatch(name):
        raise ValueError(
            f"The model name {name!r} collides with another model's or with a file of the "
            "comparison. Pass each config once, under a distinct file name."
        )


def _copy_to_yaml_config(source: ConfigAdapter, target: ConfigAdapter) -> None:
    if target.cfg.MODEL.LOAD_PROPOSALS:
        raise ValueError("MODEL.LOAD_PROPOSALS must be False: a baseline gets only the images.")
    model_values = {setting: target.get_value(setting) for setting in _MODEL_SETTINGS}
    copy_shared_keys(source.cfg, target.cfg)
    for setting, value in model_values.items():
        target.set_value(setting, value)


def _copy_to_lazy_config(source: ConfigAdapter, target: ConfigAdapter) -> None:
    """Give `target` the lazy preset's loaders and solver, with the values of `source`."""
    cfg, preset = target.cfg, load_config(DEFAULT_PRESET.with_suffix(".py")).cfg
    for phase in "train", "test":
        mapper = cfg.dataloader[phase].get("mapper")
        if mapper is None or "augmentations" not in mapper:
            raise ValueError(f"dataloader.{phase}.mapper must have an augmentations argument.")
        mapper.augmentations = preset.dataloader[phase].mapper.augmentations
        preset.dataloader[phase].mapper = mapper
    preset.train.init_checkpoint = target.weights or ""
    for section in "dataloader", "optimizer", "lr_multiplier":
        cfg[section] = preset[section]
    cfg.train.update(preset.train)
    with suppress(ValueError):  # model zoo configs omit this argument, and a model may lack it
        limit_key = target.keys[Settings.detections_per_image]
        target.merge_overrides([f"{limit_key}={source.detections_per_image}"])
    if source.optimizer.upper() not in ("", "SGD"):  # first: it replaces the optimizer's values
        target.optimizer = source.optimizer.upper()
    for setting in _SHARED_SETTINGS:
        if setting != Settings.optimizer:
            target.set_value(setting, source.get_value(setting))
    has_other_milestones = (
        Settings.milestone_fractions in source.explicit_settings
        and target.milestone_fractions is not None
        and len(target.milestone_fractions) != len(source.milestone_fractions or ())
    )
    if target.lr_schedule != source.lr_schedule or has_other_milestones:
        raise ValueError(
            "A lazy baseline needs SOLVER.LR_SCHEDULER_NAME WarmupCosineLR, or WarmupMultiStepLR "
            f"with two SOLVER.STEPS; got {source.lr_schedule} and {source.cfg.SOLVER.STEPS}."
        )
