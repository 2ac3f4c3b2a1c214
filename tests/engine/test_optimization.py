import copy

import pytest
import torch
from detectron2.solver import build_optimizer
from torch import nn

from erpn_d2.engine.optimization import TrainingStep
from tests.helpers import build_small_config


class TinyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return {"loss": self.layers(x).float().square().mean()}


def build_sgd(model, overrides=None):
    return build_optimizer(
        build_small_config(overrides={"SOLVER.BASE_LR": 0.1, **(overrides or {})}), model
    )


OPTIMIZERS = {
    "SGD": build_sgd,
    "clipped SGD": lambda model: build_sgd(
        model, {"SOLVER.CLIP_GRADIENTS.ENABLED": True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.01}
    ),
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4),
    "RMSprop": lambda model: torch.optim.RMSprop(model.parameters(), 0.01, eps=1e-4),
}


def run_reference_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x)["loss"].backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
@torch.backends.cudnn.flags(True, allow_tf32=False)
def test_fused_step_matches_unfused_with_loss_scaling_and_resume(device, name):
    reference, x = TinyModel().to(device), torch.randn(2, 3, 8, 8, device=device)
    reference_optimizer = OPTIMIZERS[name](reference)
    run_reference_step(reference, reference_optimizer, x)
    model, state = (
        copy.deepcopy(reference),
        {"optimizer": copy.deepcopy(reference_optimizer.state_dict())},
    )
    for _ in range(2):  # first from the unfused optimizer's state, then from the fused one's
        step = TrainingStep(model, OPTIMIZERS[name](model), False, state)
        step.scaler = torch.amp.GradScaler(device)
        for _ in range(2):
            step(x)
            run_reference_step(reference, reference_optimizer, x)
        state = {"optimizer": step.state_dict()["optimizer"]}
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    assert bool(step.optimizer.defaults.get("fused")) == (name != "RMSprop")
    assert len(step.optimizer.param_groups) <= 2


def test_skipped_first_step_leaves_zero_momentum(device):
    model, x = TinyModel().to(device), torch.randn(2, 3, 8, 8, device=device)
    expected = copy.deepcopy(model.state_dict())
    step = TrainingStep(model, build_sgd(model), False)
    step.scaler = torch.amp.GradScaler(device)
    step(x * torch.inf)
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
    buffers = [state["momentum_buffer"] for state in step.optimizer.state.values()]
    assert len(buffers) == 6
    assert not any(buffer.any() for buffer in buffers)
