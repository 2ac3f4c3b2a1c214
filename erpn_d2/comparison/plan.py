"""The configs, the data and the learning rates of a comparison."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..config.adapter import ConfigAdapter
from ..config.auto_config import configure_device, configure_training
from ..config.heuristics import select_learning_rate
from ..config.loading import load_config
from ..config.overrides import apply_overrides
from ..config.recipe import uses_recipe
from ..config.settings import Settings, get_max_edge_length
from ..data.splits import RegisteredSplits
from ..engine.summary import format_optimizer, summarize_data, summarize_schedule
from ..run_directory import Run
from ..utils.text import format_count
from .baselines import BASELINE_NAMES, build_baseline_config
from .custom_baselines import build_custom_baseline_config, prefix_errors
from .workload import Workload

# SGD's default learning rate works for the baseline on a few classes. On 20 classes it destroys
# the pretrained features of the baseline's backbone.
_SECOND_LR_FACTOR = 1 / 4


class ComparisonPlan:
    """The models of a comparison.

    Args:
        config: ERPN's config, with the overrides and options applied.
        yaml_config: the same as a YAML config, from which the baselines are derived.
        overrides: of a YAML config, applied to the Faster R-CNN baselines too.
        baseline_paths: the config files of custom baselines, by model name.
        trust: allow a lazy config to call any `_target_`.

    Attributes:
        source_configs: the config to pass to `train`, by model name.
        resolved_config: ERPN's config after auto-configuration, as `train` will complete it.
    """

    def __init__(
        self,
        config: ConfigAdapter,
        yaml_config: ConfigAdapter,
        overrides: Sequence[Any],
        splits: RegisteredSplits,
        baseline_paths: Mapping[str, Path],
        trust: bool,
    ) -> None:
        self.splits, self.baseline_paths, self._trust = splits, baseline_paths, trust
        self.resolved_config = self._resolve_config(config)
        short_edge = get_max_edge_length(self.resolved_config.min_size_test)
        self.source_configs = {"erpn": config}
        for name in BASELINE_NAMES:
            self.source_configs[name] = build_baseline_config(yaml_config, name, short_edge)
            apply_overrides(self.source_configs[name], overrides if yaml_config is config else ())
        for name, path in baseline_paths.items():
            with prefix_errors(path):
                self.source_configs[name] = build_custom_baseline_config(
                    path, yaml_config, len(splits.classes), trust
                )

    @property
    def baseline_names(self) -> list[str]:
        return [*BASELINE_NAMES, *self.baseline_paths]

    def get_overrides(self, name: str, learning_rate: float | None) -> list[str]:
        """Return the overrides with which a model is trained at one of the learning rates."""
        keys = self.source_configs[name].keys
        overrides = [f"{keys[Settings.learning_rate]}={learning_rate}"] if learning_rate else []
        if name in self.baseline_paths:  # the default jitter depends on the frozen stages
            reference = self._resolve_config(
                self.source_configs["erpn"], self.get_overrides("erpn", learning_rate)
            )
            overrides.append(f"{keys[Settings.jitter]}={bool(reference.jitter)}")
        return overrides

    def select_learning_rates(self) -> list[float | None]:
        """Return the default learning rates to try. None stands for the one that `train` uses."""
        source, resolved = self.source_configs["erpn"], self.resolved_config
        if Settings.learning_rate in source.explicit_settings:
            return [None]
        if uses_recipe(source) and not source.optimizer:  # a learning rate then selects SGD
            return [None, select_learning_rate(resolved.batch_size)]
        return [None, resolved.learning_rate * _SECOND_LR_FACTOR]

    def summarize(self, learning_rates: Sequence[float | None]) -> dict[str, str]:
        """Summarize the data, the schedule and the device, for the terminal and the report."""
        summary = summarize_data(self.resolved_config, self.splits) | summarize_schedule(
            self.resolved_config
        )
        if len(learning_rates) > 1 or any(learning_rates):  # each model selects its own
            summary["Schedule"] = re.sub(r", [^,]* at learning rate [^,]*", "", summary["Schedule"])
        for name in self.baseline_paths:
            weights = Path(self.source_configs[name].weights or "random").name
            summary[f"Initial weights of {name}"] = weights
        summary["Timed on"] = self._describe_device()
        values = " and ".join(map(self.describe_learning_rate, learning_rates))
        if len(learning_rates) > 1:
            criterion = "validation" if self.splits.spec.validation else "evaluation"
            summary["Learning rates"] = f"each model's best of {values}, by {criterion} AP"
        elif any(learning_rates):
            summary["Learning rates"] = f"{values} only"
        return summary

    def describe_learning_rate(self, learning_rate: float | None) -> str:
        """Describe one of `select_learning_rates`, as in "0.01 (SGD)"."""
        config = self.source_configs["erpn"] if learning_rate else self.resolved_config
        return f"{learning_rate or config.learning_rate:g} ({format_optimizer(config)})"

    def build_untrained_workload(self, name: str) -> Workload:
        config = self._resolve_config(self.source_configs[name])
        return Workload.from_config(config, self.splits.eval_name)

    def load_trained_workload(self, run: Run) -> Workload:
        config = self.resolved_config
        return Workload.from_run(
            run,
            device=config.device,
            trust=self._trust,
            compile=config.compile,
            dataset_name=self.splits.eval_name,
        )

    def _resolve_config(
        self, source: ConfigAdapter, overrides: Sequence[str] = ()
    ) -> ConfigAdapter:
        config = load_config(source)
        config.merge_overrides(overrides)
        configure_device(config)
        configure_training(config, self.splits, slice=False)
        return config

    def _describe_device(self) -> str:
        device = torch.device(self.resolved_config.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        precision = "mixed precision" if self.resolved_config.amp_enabled else "float32"
        return f"{name}, {format_count(torch.get_num_threads(), 'thread')}, {precision}"
