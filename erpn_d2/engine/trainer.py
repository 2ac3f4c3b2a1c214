"""Assembling the optimizer, the data loader, the training loop and its hooks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter
from torch import nn

from ..checkpoint.file_names import METRICS_FILE
from ..config.adapter import ConfigAdapter
from ..config.settings import Settings
from ..modeling.meta_arch.rcnn import get_collate_function
from ..run_directory import Run
from ..solver import WeightAveragingHook
from ..utils.observer import Observer
from ..utils.signals import handle_interrupts
from .hooks import CheckpointHook, PeriodicEvalHook, ProgressHook, SeedHook, StepTimerHook
from .loop import TrainingLoop
from .optimization import TrainingStep
from .train_loader import build_train_loader
from .validation import BestWeightsHook


class Trainer:
    """Builds everything in its constructor, so an invalid setting fails before a file is written.

    Args:
        checkpoint: what `load_checkpoint_strict` returned for a resumed run; empty for a new one.
    """

    def __init__(self, config: ConfigAdapter, model: nn.Module, checkpoint: dict[str, Any]) -> None:
        self._config, self._model = config, model
        self._start_iteration = checkpoint.get("iteration", -1) + 1
        self._timer = StepTimerHook(float(checkpoint.get("training_seconds", 0)))
        _check_schedule(config)
        torch.backends.cudnn.benchmark = bool(config.cudnn_benchmark)
        trainer_state = checkpoint.get("trainer", {})
        self._hook_states = trainer_state.get("hooks", {})
        self._averaging = WeightAveragingHook(model, config.weight_averaging or 0)
        step = TrainingStep(
            _wrap_in_ddp(config, model),
            config.build_optimizer(model),
            bool(config.amp_enabled),
            trainer_state.get("_trainer", trainer_state),  # DefaultTrainer nests it, or omits it
        )
        self._scheduler = config.build_lr_scheduler(step.optimizer)
        self._scheduler.last_epoch = self._start_iteration
        for group, lr in zip(step.optimizer.param_groups, self._scheduler.get_lr(), strict=True):
            group["lr"] = lr
        batches = build_train_loader(config, self._start_iteration, get_collate_function(model))
        self._loop = TrainingLoop(step, batches, min(20, max(1, config.max_iter // 30)))

    def train(
        self,
        run: Run,
        observer: Observer,
        evaluate: Callable[[], dict[str, Any]],
        validate: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        """Train into `run`'s directory. On SIGINT or SIGTERM, save and raise KeyboardInterrupt.

        Args:
            evaluate: called every `eval_period` iterations; returns the metrics by task.
            validate: likewise, on the images that select the best weights. None: keep the last.
        """
        config, loop, eval_period = self._config, self._loop, self._config.eval_period or 0
        precise_bn = writer = best_weights = None
        if validate:
            best_weights = BestWeightsHook(run, self._model, self._averaging, validate)
        for hook in self._averaging, best_weights:
            if hook and (state := self._hook_states.get(type(hook).__qualname__)):
                hook.load_state_dict(state)
        if config.precise_bn_enabled:
            loader = build_train_loader(config, 0)
            precise_bn = hooks.PreciseBN(
                eval_period, self._model, loader, config.precise_bn_iterations
            )
        if comm.is_main_process():
            json_writer = JSONWriter(str(run.folder / METRICS_FILE))
            writer = hooks.PeriodicWriter([json_writer], period=loop.log_period)
        with _defer_interrupts() as interrupt_event:
            loop.register_hooks(
                [
                    SeedHook(config.seed),
                    self._timer,
                    ProgressHook(observer),
                    hooks.LRScheduler(loop.optimizer, self._scheduler),
                    self._averaging,
                    precise_bn,
                    PeriodicEvalHook(eval_period, self._averaging.use_average()(evaluate)),
                    best_weights,
                    writer,
                    CheckpointHook(run, config, self._model, self._timer, interrupt_event),
                ]
            )
            loop.train(self._start_iteration, config.max_iter)


def _check_schedule(config: ConfigAdapter) -> None:
    if config.batch_size % comm.get_world_size():
        raise ValueError(
            f"{config.keys[Settings.batch_size]} ({config.batch_size}) must be a multiple of the "
            f"number of processes ({comm.get_world_size()})."
        )
    if (warmup_fraction := config.warmup_fraction or 0) >= 1:
        raise ValueError(
            f"{config.keys[Settings.warmup_fraction]} ({round(warmup_fraction * config.max_iter)} "
            f"iterations) must be less than {config.keys[Settings.max_iter]} ({config.max_iter})."
        )


def _wrap_in_ddp(config: ConfigAdapter, model: nn.Module) -> nn.Module:
    options = {"broadcast_buffers": False, **(config.ddp_options or {})}
    if torch.device(config.device).type != "cuda":
        options["device_ids"] = None
    return create_ddp_model(model, **options)


@contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """The first SIGINT or SIGTERM only sets the yielded event, so the iteration can complete."""
    event = threading.Event()

    def handle_signal(signal_number: int, frame: Any) -> None:
        # torchrun forwards a Ctrl-C that its processes have already received.
        if event.is_set() and comm.get_world_size() == 1:
            raise KeyboardInterrupt
        event.set()

    with handle_interrupts(handle_signal):
        yield event
