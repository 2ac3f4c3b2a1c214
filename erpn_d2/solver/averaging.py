"""An exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor, nn

from ..utils.checks import check_range

_UPDATE_PERIOD = 4  # iterations; consecutive weights are nearly equal


class WeightAveragingHook(HookBase):
    """Averages the trainable parameters and the batch norm statistics.

    The last iteration loads the average into the model, so register this hook before those that
    save or evaluate it.

    Args:
        fraction: the time constant of the average, as a fraction of the iterations so far.
            0 disables averaging.
    """

    def __init__(self, model: nn.Module, fraction: float) -> None:
        check_range("SOLVER.WEIGHT_AVERAGING", fraction, 0, 1)
        self._model, self._fraction = model, fraction
        self._average: list[Tensor] = []

    @torch.no_grad()
    def after_step(self) -> None:
        iteration_count = self.trainer.iter + 1
        is_final = iteration_count == self.trainer.max_iter
        if not self._fraction or (iteration_count % _UPDATE_PERIOD and not is_final):
            return
        tensors = self._get_tensors()
        self._average = self._average or [tensor.clone() for tensor in tensors]
        weight = min(1, _UPDATE_PERIOD / (self._fraction * iteration_count))
        torch._foreach_lerp_(self._average, tensors, weight)
        if is_final:
            torch._foreach_copy_(tensors, self._average)
            self._average = []

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Load the average into the model for the duration of the block."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average} if self._average else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pairs = zip(self._get_tensors(), state["average"], strict=True)
        self._average = [torch.empty_like(tensor).copy_(saved) for tensor, saved in pairs]

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for tensor, average in zip(self._get_tensors(), self._average, strict=False):
            previous = tensor.clone()
            tensor.copy_(average)
            average.copy_(previous)

    def _get_tensors(self) -> list[Tensor]:
        norms = [
            m for m in self._model.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)
        ]
        statistics = [x for norm in norms for x in norm.buffers() if x.is_floating_point()]
        return [p for p in self._model.parameters() if p.requires_grad] + statistics
