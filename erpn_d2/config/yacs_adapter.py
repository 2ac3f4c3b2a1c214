"""The adapter for Detectron2's YAML configs."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.data.detection_utils import build_augmentation
from detectron2.data.transforms import Augmentation
from detectron2.modeling import build_model
from detectron2.solver import build_lr_scheduler
from detectron2.utils.file_io import PathManager
from torch import nn

from ..checkpoint.safe_loading import check_pickle, iter_config_items, read_yaml
from ..d2_compat import load_yaml_with_base, parse_cfg_value
from ..solver import build_optimizer
from .adapter import ConfigAdapter, create_unknown_key_error, find_class_count_keys
from .defaults import add_erpn_config
from .presets import is_builtin_config
from .settings import ALL_SETTINGS, Setting, Settings

_PROJECT_HINT = "(DETECTRON2_ENV_MODULE loads a project's modules and config keys.)"


class YacsAdapter(ConfigAdapter):
    """Wraps a `CfgNode`, which it defrosts and modifies in place."""

    __slots__ = ()

    def __init__(self, cfg: CfgNode) -> None:
        cfg.defrost()
        add_erpn_config(cfg)
        super().__init__(cfg, {s: s.yacs_key for s in ALL_SETTINGS if s.yacs_key})
        if cfg.MODEL.META_ARCHITECTURE == "RetinaNet":
            self.keys[Settings.num_classes] = "MODEL.RETINANET.NUM_CLASSES"
            self.keys[Settings.score_threshold] = "MODEL.RETINANET.SCORE_THRESH_TEST"

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load `path` and its `_BASE_` files. Keys in files that are not built in are explicit."""
        explicit_keys: list[str] = []

        def open_file(filename: str) -> IO[str]:
            file = Path(PathManager.get_local_path(filename))
            # Built-in configs are exempt from safe loading: some of Detectron2's call `eval`.
            if not file.is_file() or not is_builtin_config(file):
                explicit_keys.extend(_list_leaf_keys(read_yaml(file), file))
            return open(file, encoding="utf-8-sig", errors="replace")

        cfg = _create_default_cfg()
        _merge_tree(cfg, load_yaml_with_base(str(path), open_file), path)
        config = cls(cfg)
        config.explicit_settings |= config._find_settings(explicit_keys)
        return config

    @classmethod
    def from_tree(cls, tree: dict[str, Any], source_path: Path) -> Self:
        """Load a dumped config. `source_path` is for error messages."""
        cfg = _create_default_cfg()
        cfg.set_new_allowed(True)  # Detectron2's 0.6 release and its main branch differ in keys
        _merge_tree(cfg, tree, source_path)
        cfg.set_new_allowed(False)
        return cls(cfg)

    def get_value(self, setting: Setting[Any]) -> Any:
        if setting not in self.keys:
            return None
        value, max_iter = self._select(self.keys[setting]), max(self.cfg.SOLVER.MAX_ITER, 1)
        if setting == Settings.warmup_fraction:
            return value / max_iter
        if setting == Settings.milestone_fractions:
            return tuple(milestone / max_iter for milestone in value)
        return tuple(value) if isinstance(value, list) else value

    def set_value(self, setting: Setting[Any], value: Any) -> None:
        max_iter = self.cfg.SOLVER.MAX_ITER
        if setting == Settings.warmup_fraction:
            value = min(round(value * max_iter), max_iter - 1)
        elif setting == Settings.milestone_fractions:
            milestones = {round(fraction * max_iter) for fraction in value}
            value = tuple(sorted(m for m in milestones if 0 < m < max_iter))
        elif setting == Settings.roi_iou_thresholds:
            value = list(value)  # Detectron2's `Matcher` modifies it
        elif setting in (Settings.train_datasets, Settings.test_datasets):
            value = (value,) if isinstance(value, str) else value
        if setting in self.keys:
            section_key, _, name = self.keys[setting].rpartition(".")
            (self._select(section_key) if section_key else self.cfg)[name] = value

    def set_class_counts(self, class_count: int) -> None:
        for key in find_class_count_keys(self.cfg.MODEL):
            self.cfg.merge_from_list([f"MODEL.{key}", class_count])

    def supports_slicing(self) -> bool:
        model = self.cfg.MODEL
        is_detector = model.META_ARCHITECTURE != "ProposalNetwork" and not model.LOAD_PROPOSALS
        return is_detector and not (self.mask_on or self.keypoint_on)

    def _select(self, key: str) -> Any:
        return functools.reduce(getattr, key.split("."), self.cfg)

    def _merge_overrides(self, overrides: list[str]) -> list[str]:
        leaf_keys = _list_leaf_keys(self.cfg, "The config")
        known_keys = [key for key in leaf_keys if not re.search(r"\.\d", key)]  # no list items
        keys, tokens = [], iter(overrides)
        for token in tokens:
            key, separator, inline_value = token.partition("=")
            if key not in known_keys:
                raise create_unknown_key_error(key, known_keys)
            if (text := inline_value if separator else next(tokens, None)) is None:
                raise ValueError(f"The override {key} has no value.")
            self.cfg.merge_from_list([key, self._coerce_value(key, text)])
            keys.append(key)
        return keys

    def _coerce_value(self, key: str, text: str) -> Any:
        current, parsed = self._select(key), parse_cfg_value(text)
        if isinstance(current, bool) and text in ("true", "false"):
            return text == "true"
        coerced = _coerce_number(parsed, current)
        return text if coerced is parsed else coerced

    def _build_model(self) -> nn.Module:
        cfg = self.cfg.clone()
        if cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN":
            cfg.MODEL.META_ARCHITECTURE = "RCNNWithProposals"
        try:
            return build_model(cfg)
        except KeyError as error:  # an unregistered name
            raise ValueError(f"{error.args[0]} {_PROJECT_HINT}") from error

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(self.cfg, model)

    def build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return build_lr_scheduler(self.cfg, optimizer)

    def get_train_loader_call(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        self._check_proposal_files("TRAIN")
        return build_detection_train_loader, build_detection_train_loader.from_config(self.cfg)

    def build_test_loader(self, dataset_name: str) -> Any:
        self._check_proposal_files("TEST")
        cfg = self.cfg.clone()
        cfg.DATASETS.TEST = (dataset_name,)
        return build_detection_test_loader(cfg, dataset_name)

    def _check_proposal_files(self, phase: str) -> None:
        if self.cfg.MODEL.LOAD_PROPOSALS:
            for filename in self.cfg.DATASETS[f"PROPOSAL_FILES_{phase}"]:
                check_pickle(PathManager.get_local_path(filename))

    def build_test_augmentations(self) -> list[Augmentation]:
        return build_augmentation(self.cfg, is_train=False)

    def dump(self) -> str:
        cfg = self.cfg.clone()
        if not self.compile:
            del cfg.MODEL.ERPN["COMPILE"]
        return cfg.dump()


def _create_default_cfg() -> CfgNode:
    cfg = get_cfg()
    add_erpn_config(cfg)
    return cfg


def _list_leaf_keys(tree: dict[str, Any], source: object) -> list[str]:
    return [key for key, value in iter_config_items(tree, source) if not isinstance(value, dict)]


def _coerce_number(value: Any, current: Any) -> Any:
    """Accept 1 for 1.0, 1e4 for 10000, and 320 for (320,), which yacs rejects."""
    if type(value) not in (int, float):
        return value
    if isinstance(current, tuple):
        return (value,)
    if type(current) is float or (type(current) is int and float(value).is_integer()):
        return type(current)(value)
    return value


def _coerce_tree(tree: Any, current: Any) -> Any:
    if isinstance(tree, dict) and isinstance(current, dict):
        return {key: _coerce_tree(value, current.get(key)) for key, value in tree.items()}
    parsed = parse_cfg_value(tree) if isinstance(tree, str) else tree  # YAML reads 1e4 as text
    coerced = _coerce_number(parsed, current)
    return tree if coerced is parsed else coerced


def _merge_tree(cfg: CfgNode, tree: dict[str, Any], source_path: Path) -> None:
    try:
        cfg.merge_from_other_cfg(CfgNode(_coerce_tree(tree, cfg)))
    except (AssertionError, KeyError, ValueError) as error:
        hint = f" {_PROJECT_HINT}" if isinstance(error, KeyError) else ""
        raise ValueError(f"{source_path}: {error.args[0]}{hint}") from None
