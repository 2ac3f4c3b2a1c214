from types import SimpleNamespace

import pytest
import torch
from torch import nn

from erpn_d2.engine.optimization import fuse_optimizer
from erpn_d2.solver import ClippedAdamW, WeightAveragingHook, build_optimizer
from tests.helpers import build_small_config


def build_model():
    backbone = nn.ModuleDict({"bottom_up": nn.Linear(2, 2), "lateral": nn.Linear(2, 2)})
    return nn.ModuleDict({"backbone": backbone, "norm": nn.BatchNorm2d(2)})


@pytest.mark.parametrize(("name", "bias_decay"), [("AdamW", 0), ("SGD", 0.3)])
def test_multiplier_applies_only_to_pretrained_layers(name, bias_decay):
    overrides = {
        "OPTIMIZER": name,
        "BASE_LR": 2.0,
        "BACKBONE_MULTIPLIER": 0.25,
        "WEIGHT_DECAY": 0.3,
    }
    cfg = build_small_config(overrides={f"SOLVER.{key}": v for key, v in overrides.items()})
    cfg.SOLVER.WEIGHT_DECAY_BIAS, model = None, build_model()
    optimizer = build_optimizer(cfg, model)
    settings = {
        p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]
    }
    assert isinstance(optimizer, getattr(torch.optim, name))
    assert settings[model.backbone.bottom_up.weight] == (0.5, 0.3)
    assert settings[model.backbone.lateral.weight] == (2, 0.3)
    assert settings[model.backbone.lateral.bias] == (2, bias_decay)
    assert settings[model.norm.weight] == (2, 0)


def test_unknown_optimizer_names_the_key():
    with pytest.raises(ValueError, match=r"SOLVER\.OPTIMIZER"):
        build_optimizer(build_small_config(overrides={"SOLVER.OPTIMIZER": "Lion"}), build_model())


def test_fused_copy_clips_the_norm_of_all_gradients_together():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    groups = [{"params": [first]}, {"params": [second], "lr": 0.5}]
    optimizer = fuse_optimizer(ClippedAdamW(groups, max_gradient_norm=2.5))
    first.grad, second.grad = torch.tensor([3.0]), torch.tensor([4.0])
    optimizer.step()
    assert optimizer.param_groups[0]["fused"]
    assert [first.grad.item(), second.grad.item()] == pytest.approx([1.5, 2.0])


def test_average_follows_its_formula_and_replaces_the_final_weights():
    model = nn.BatchNorm2d(1)
    hook = WeightAveragingHook(model, fraction=1.0)  # the mean of every fourth iteration
    hook.trainer = trainer = SimpleNamespace(max_iter=12)
    for trainer.iter in range(12):
        for tensor in model.weight.data, model.running_mean:
            tensor.fill_(trainer.iter + 1)
        hook.after_step()
        if trainer.iter == 8:
            with hook.use_average():
                assert model.weight.item() == 6
            assert model.weight.item() == 9
    assert [model.weight.item(), model.running_mean.item()] == pytest.approx([8, 8])
