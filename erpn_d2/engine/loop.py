"""Detectron2's training loop, reading the losses from the device only when they are logged."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from torch import Tensor

from .optimization import TrainingStep


class TrainingLoop(TrainerBase):
    """Replaces `SimpleTrainer` and `AMPTrainer`, which synchronize at every iteration.

    Args:
        log_period: the number of iterations between transfers of the losses to the host.
    """

    def __init__(self, step: TrainingStep, batches: Iterator[Any], log_period: int) -> None:
        super().__init__()
        self.step, self.model, self.optimizer = step, step.model, step.optimizer
        self.log_period = log_period
        self._batches = batches
        self._pending: list[tuple[int, float, dict[str, Tensor]]] = []  # iteration, data time

    def run_step(self) -> None:
        start_time = time.perf_counter()
        batch = next(self._batches)
        data_time = time.perf_counter() - start_time
        self._pending.append((self.iter, data_time, self.step(batch)))
        if self.is_logging_iteration():
            self.flush_metrics()

    def is_logging_iteration(self) -> bool:
        return (self.iter + 1) % self.log_period == 0 or self.iter + 1 == self.max_iter

    def flush_metrics(self) -> None:
        """Store the pending losses, and raise if one is not finite. All processes must call it."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        values = torch.stack([x.float() for _, _, losses in pending for x in losses.values()])
        gathered = comm.all_gather((values.tolist(), [data_time for _, data_time, _ in pending]))
        means = iter(np.mean([losses for losses, _ in gathered], axis=0).tolist())
        data_times = np.max([times for _, times in gathered], axis=0)
        for (iteration, _, losses), data_time in zip(pending, data_times, strict=True):
            metrics = {name: next(means) for name in losses}
            total_loss = sum(metrics.values())
            if not np.isfinite(total_loss):
                raise FloatingPointError(
                    f"The loss is Inf or NaN at iteration {iteration}: {metrics}. Lower the "
                    "learning rate, or turn mixed precision off."
                )
            self.storage.iter = iteration  # the last is the current iteration
            self.storage.put_scalars(**metrics | {"total_loss": total_loss, "data_time": data_time})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.step.state_dict()
