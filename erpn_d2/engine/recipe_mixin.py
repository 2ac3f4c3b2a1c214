"""The default training recipe, for Detectron2's `DefaultTrainer`."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn

from ..config.loading import find_changed_settings, load_config
from ..config.recipe import apply_recipe, uses_recipe
from ..config.settings import Settings
from ..config.yacs_adapter import YacsAdapter
from ..solver import WeightAveragingHook, build_optimizer


class RecipeMixin:
    """Trains with the optimizer, schedule and weight averaging of `erpn train`.

        class Trainer(RecipeMixin, DefaultTrainer): ...

    A solver key that differs from the default preset's is kept. So another `SOLVER.BASE_LR` means
    SGD, unless `SOLVER.OPTIMIZER` is ADAMW.
    """

    cfg: CfgNode
    model: Any

    def __init__(self, cfg: CfgNode, *args: Any, **kwargs: Any) -> None:
        config = YacsAdapter(cfg.clone())
        config.explicit_settings = find_changed_settings(config)
        # As fractions, the preset's milestones change with `SOLVER.MAX_ITER`.
        if tuple(cfg.SOLVER.STEPS) in ((), load_config().cfg.SOLVER.STEPS):
            config.explicit_settings.discard(Settings.milestone_fractions)
        if uses_recipe(config):
            apply_recipe(config)
        super().__init__(config.cfg, *args, **kwargs)  # type: ignore[call-arg]

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    def build_hooks(self) -> list[HookBase | None]:
        averaging = WeightAveragingHook(self.model, self.cfg.SOLVER.WEIGHT_AVERAGING)
        return [averaging, *super().build_hooks()]  # type: ignore[misc]
