"""Training hooks that make a run safe to interrupt and exact to resume."""

import random
import threading
import time

import numpy as np
import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from torch import nn

from ..checkpoint.file_names import (
    CONFIG_FILE,
    EVALUATION_FILES,
    FINAL_CHECKPOINT,
    LATEST_CHECKPOINT,
    LATEST_CONFIG_FILE,
    RECORD_FILE,
)
from ..checkpoint.weights import save_checkpoint
from ..config.adapter import ConfigAdapter
from ..run_directory import Run
from ..utils.observer import Observer

_CHECKPOINT_INTERVAL_SECONDS = 60


class SeedHook(HookBase):
    """Seeds each iteration by its number, so a resumed run draws the same random numbers."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def before_step(self) -> None:
        seed = hash((self._seed, self.trainer.iter, comm.get_rank())) % 2**31
        # torch.manual_seed would record a stack trace for each device type that is not in use.
        for seed_rng in random.seed, np.random.seed, torch.default_generator.manual_seed:
            seed_rng(seed)
        if self.trainer.step.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)


class StepTimerHook(HookBase):
    """Adds each iteration's time to `total_seconds`. Register it before any slow hook."""

    def __init__(self, total_seconds: float) -> None:
        self.total_seconds = total_seconds

    def before_step(self) -> None:
        self._start_time = time.perf_counter()

    def after_step(self) -> None:
        self.total_seconds += time.perf_counter() - self._start_time


class ProgressHook(HookBase):
    """Reports the iteration and the smoothed loss to an `Observer`."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._detail = observer, ""

    def before_train(self) -> None:
        self._observer.progress("Training", self.trainer.iter, self.trainer.max_iter)

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.is_logging_iteration():
            self._detail = f"loss {trainer.storage.history('total_loss').median(20):.3f}"
        self._observer.progress("Training", trainer.iter + 1, trainer.max_iter, self._detail)


class PeriodicEvalHook(hooks.EvalHook):
    """`EvalHook` without the final evaluation, which `train` runs to write the report."""

    def after_train(self) -> None:
        pass


class CheckpointHook(HookBase):
    """Saves a checkpoint every minute, at the config's period, and at the last iteration.

    The config is stored with each checkpoint, so the weights never have another's.
    Once `interrupt_event` is set on any rank, it saves and raises KeyboardInterrupt.
    """

    def __init__(
        self,
        run: Run,
        config: ConfigAdapter,
        model: nn.Module,
        timer: StepTimerHook,
        interrupt_event: threading.Event,
    ) -> None:
        self._run, self._model, self._timer = run, model, timer
        self._period, self._interrupt_event = config.checkpoint_period, interrupt_event
        self._config_text = config.dump()
        self._last_save_time = time.monotonic()

    def after_step(self) -> None:
        next_iteration = self.trainer.iter + 1
        is_final = next_iteration == self.trainer.max_iter
        is_interrupted, is_overdue = self._poll_ranks()
        is_periodic = self._period and next_iteration % self._period == 0
        if is_final or is_interrupted or is_overdue or is_periodic:
            self.trainer.flush_metrics()  # diverged weights must not replace the last checkpoint
            if comm.is_main_process():
                self._save_checkpoint(is_final)
            self._last_save_time = time.monotonic()
        if is_interrupted:
            comm.synchronize()  # torchrun kills all ranks once one has exited
            raise KeyboardInterrupt(
                f"Stopped after {next_iteration} iterations. Pass --resume to resume."
            )

    def _poll_ranks(self) -> tuple[bool, bool]:
        """Return whether any rank was interrupted, and whether a timed checkpoint is due."""
        is_multi_gpu = comm.get_world_size() > 1 and self.trainer.step.device.type == "cuda"
        if is_multi_gpu and not self.trainer.is_logging_iteration():
            return False, False  # all_gather would synchronize the ranks at every iteration
        is_overdue = time.monotonic() - self._last_save_time > _CHECKPOINT_INTERVAL_SECONDS
        flags = comm.all_gather((self._interrupt_event.is_set(), is_overdue))
        interrupted_flags, overdue_flags = zip(*flags, strict=True)
        return any(interrupted_flags), any(overdue_flags)

    def _save_checkpoint(self, is_final: bool) -> None:
        run, iteration = self._run, self.trainer.iter
        run.steps, run.training_seconds = iteration + 1, self._timer.total_seconds
        if is_final:
            run.thresholds = run.validation_ap = None  # those of the previous final weights
        is_extending = not is_final and (run.folder / FINAL_CHECKPOINT).exists()
        config_file = LATEST_CONFIG_FILE if is_extending else CONFIG_FILE
        save_checkpoint(
            run.folder / (FINAL_CHECKPOINT if is_final else LATEST_CHECKPOINT),
            self._model,
            {config_file: self._config_text, RECORD_FILE: run.dump()},
            EVALUATION_FILES if is_final else (),
            trainer=self.trainer.state_dict(),
            iteration=iteration,
            training_seconds=run.training_seconds,
        )
        for name in (LATEST_CHECKPOINT, LATEST_CONFIG_FILE) if is_final else ():
            (run.folder / name).unlink(missing_ok=True)
