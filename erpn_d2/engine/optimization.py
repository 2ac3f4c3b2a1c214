"""One optimization step: mixed precision and a fused optimizer, with no synchronization."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..modeling.meta_arch.batching import PaddedBatch
from ..solver import ClippedAdamW


class TrainingStep:
    """Runs forward, backward and the update for a batch. Returns detached losses on the device.

    Args:
        optimizer: as the config builds it. Checkpoints keep its parameter groups, while
            `self.optimizer`, which may be a fused copy, performs the updates.
        mixed_precision: float16 with loss scaling on a GPU, bfloat16 on a CPU.
        state: what `state_dict` returned in an earlier run.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        mixed_precision: bool,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.device = model.train(), next(model.parameters()).device
        self.mixed_precision = mixed_precision
        self.scaler = torch.amp.GradScaler(enabled=mixed_precision and self.device.type == "cuda")
        self._configured_optimizer = optimizer
        self._load_state(state or {})
        self.optimizer = fuse_optimizer(optimizer)

    def __call__(self, batch: list[dict[str, Any]] | PaddedBatch) -> dict[str, Tensor]:
        if isinstance(batch, list) and self.device.type == "cuda":  # Detectron2's copy would block
            batch = [{**r, "image": r["image"].to(self.device, non_blocking=True)} for r in batch]
        with torch.autocast(self.device.type, enabled=self.mixed_precision):
            losses = self.model(batch)
        losses = {"total_loss": losses} if isinstance(losses, Tensor) else losses
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self.scaler.unscale_(self.optimizer)  # Detectron2 clips gradients inside `step`
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {name: loss.detach() for name, loss in losses.items()}

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer": self._configured_optimizer.state_dict()}
        return state | (
            {"grad_scaler": self.scaler.state_dict()} if self.scaler.is_enabled() else {}
        )

    def _load_state(self, state: dict[str, Any]) -> None:
        """Load the momentum from the checkpoint, but keep the config's hyperparameters."""
        if saved := state.get("optimizer"):
            groups = self._configured_optimizer.state_dict()["param_groups"]
            if [g["params"] for g in groups] != [g["params"] for g in saved["param_groups"]]:
                raise ValueError(
                    "The checkpoint's optimizer has other parameter groups than the config's. "
                    "Keep the optimizer and the trainable layers unchanged to resume."
                )
            self._configured_optimizer.load_state_dict({**saved, "param_groups": groups})
        if state.get("grad_scaler"):
            self.scaler.load_state_dict(state["grad_scaler"])


def fuse_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return a fused copy of SGD, Adam or AdamW that shares its state; any other one unchanged.

    Detectron2 may give each parameter a group, and each group is a kernel launch, so groups with
    equal hyperparameters are merged.
    """
    is_fusable = type(optimizer).__init__ in [c.__init__ for c in (SGD, Adam, AdamW, ClippedAdamW)]
    if not is_fusable or any(group.get("dampening") for group in optimizer.param_groups):
        return optimizer
    merged: dict[str, dict[str, Any]] = defaultdict(lambda: {"params": []})
    for group in optimizer.param_groups:
        settings = {**group, "fused": True, "foreach": False}
        parameters = settings.pop("params")
        merged_group = merged[repr(sorted(settings.items()))]
        merged_group.update(settings, params=merged_group["params"] + parameters)
        for parameter in filter(lambda p: p.requires_grad, parameters):
            _prepare_state(optimizer.state[parameter], parameter, bool(group.get("momentum")))
    fused = type(optimizer)(list(merged.values()), fused=True)  # type: ignore[call-arg]
    fused.state = optimizer.state
    return fused


def _prepare_state(state: dict[str, Any], parameter: Tensor, has_momentum: bool) -> None:
    """Fused kernels need the state on the parameter's device and in its memory format."""
    # Fused SGD would leave its buffers uninitialized if the loss scaler skipped the first step.
    if has_momentum and state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    for name, value in state.items():
        if name == "step":
            state[name] = value.to(parameter.device)
        elif value is not None:
            state[name] = torch.empty_like(parameter).copy_(value)
