"""AdamW with gradient clipping, and a lower learning rate for the pretrained backbone."""

from collections import defaultdict
from typing import Any

import detectron2.solver
import torch
from detectron2.config import CfgNode
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from ..modeling.backbone.base import ImageNetBackbone
from ..utils.checks import check_range, get_choice


class ClippedAdamW(torch.optim.AdamW):
    """AdamW that first clips the norm of all gradients together.

    Detectron2's `SOLVER.CLIP_GRADIENTS` clips each parameter's gradient separately.

    Args:
        max_gradient_norm: 0 disables clipping.
        kwargs: arguments of `AdamW`.
    """

    def __init__(self, params: Any, max_gradient_norm: float = 1.0, **kwargs: Any) -> None:
        check_range("SOLVER.MAX_GRADIENT_NORM", max_gradient_norm, 0)
        super().__init__(params, **kwargs)
        for group in self.param_groups:  # so that a copy built from the groups has it too
            group.setdefault("max_gradient_norm", max_gradient_norm)

    def step(self, closure: Any = None) -> Any:
        if max_norm := self.param_groups[0]["max_gradient_norm"]:
            parameters = [p for group in self.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
        return super().step(closure)


def get_parameter_groups(
    model: nn.Module, base_lr: float, backbone_multiplier: float
) -> list[dict[str, Any]]:
    """Group the trainable parameters. Biases and norms get no weight decay.

    Args:
        backbone_multiplier: the factor on `base_lr` for the pretrained layers.
    """
    pretrained_ids = _find_pretrained_ids(model, backbone_multiplier)
    groups = defaultdict(list)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        groups[id(parameter) in pretrained_ids, parameter.dim() > 1].append(parameter)
    return [
        {"params": parameters, "lr": base_lr * (backbone_multiplier if is_pretrained else 1)}
        | ({} if has_decay else {"weight_decay": 0.0})
        for (is_pretrained, has_decay), parameters in groups.items()
    ]


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build `SOLVER.OPTIMIZER`, with `SOLVER.BACKBONE_MULTIPLIER`. "" is Detectron2's SGD."""
    builders = {"SGD": _build_sgd, "ADAMW": _build_adamw}
    name = cfg.SOLVER.OPTIMIZER.upper() or "SGD"
    return get_choice("SOLVER.OPTIMIZER", name, builders)(cfg, model)


def _build_adamw(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    return maybe_add_gradient_clipping(cfg, ClippedAdamW)(
        get_parameter_groups(model, solver.BASE_LR, solver.BACKBONE_MULTIPLIER),
        max_gradient_norm=solver.MAX_GRADIENT_NORM,
        lr=solver.BASE_LR,
        weight_decay=solver.WEIGHT_DECAY,
    )


def _build_sgd(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    optimizer = detectron2.solver.build_optimizer(cfg, model)
    if (multiplier := cfg.SOLVER.BACKBONE_MULTIPLIER) != 1:
        pretrained_ids = _find_pretrained_ids(model, multiplier)
        optimizer.param_groups = [
            group | {"params": parameters, "lr": group["lr"] * factor}
            for group in optimizer.param_groups
            for is_pretrained, factor in ((False, 1), (True, multiplier))
            if (
                parameters := [
                    p for p in group["params"] if (id(p) in pretrained_ids) == is_pretrained
                ]
            )
        ]
    return optimizer


def _find_pretrained_ids(model: Any, multiplier: float) -> set[int]:
    """Return the ids of the backbone's parameters, without those of a feature pyramid."""
    check_range("SOLVER.BACKBONE_MULTIPLIER", multiplier, 0)
    model = getattr(model, "module", model)  # under DistributedDataParallel
    backbone = getattr(model, "backbone", nn.Module())  # a custom meta-architecture may have none
    backbone = getattr(backbone, "bottom_up", backbone)
    if isinstance(backbone, ImageNetBackbone):
        backbone = backbone.get_pretrained_module()
    return set(map(id, backbone.parameters()))
