"""Evaluating during training, and keeping the weights with the best result."""

import copy
import math
from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from ..run_directory import Run
from ..solver import WeightAveragingHook

_EVALUATION_COUNT = 5  # per run, evenly spaced
_MIN_ITERATIONS = 100
_MAX_IMAGES = 1000
_IMAGES_PER_TRAINING_IMAGE = 0.25  # over all evaluations, which bounds their share of the time


def select_validation_size(max_iter: int, batch_size: int) -> int:
    """Return the maximum number of validation images; 0 if the run is too short to evaluate."""
    image_count = _IMAGES_PER_TRAINING_IMAGE * max_iter * batch_size / _EVALUATION_COUNT
    return min(round(image_count), _MAX_IMAGES) if max_iter >= _MIN_ITERATIONS else 0


class BestWeightsHook(HookBase):
    """Evaluates five times, and loads the best weights at the last iteration.

    Args:
        run: its `best_iteration` is set at the last iteration.
        averaging: provides the weights to evaluate.
        evaluate: evaluates `model`, and returns the metrics by task on the main process.
    """

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        averaging: WeightAveragingHook,
        evaluate: Callable[[], dict[str, Any]],
    ) -> None:
        self._run, self._model, self._averaging, self._evaluate = run, model, averaging, evaluate
        self._best: dict[str, Any] = {}

    def after_step(self) -> None:
        iteration_count, max_iter = self.trainer.iter + 1, self.trainer.max_iter
        if iteration_count * _EVALUATION_COUNT % max_iter >= _EVALUATION_COUNT:
            return
        with self._averaging.use_average():
            name, value = comm.all_gather(_select_metric(self._evaluate()))[0]
            if value >= self._best.get("value", 0):  # false for NaN
                weights = copy.deepcopy(self._model.state_dict())
                self._best = {"value": value, "iteration": iteration_count, "weights": weights}
        if math.isfinite(value):
            self.trainer.storage.put_scalar(f"validation/{name}", value, smoothing_hint=False)
        if iteration_count == max_iter and self._best:
            self._model.load_state_dict(self._best["weights"])
            self._run.best_iteration, self._best = self._best["iteration"], {}

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state


def _select_metric(results: dict[str, Any]) -> tuple[str, float]:
    """Return the AP of the most specific task or, for a proposal network, the recall."""
    for task in "keypoints", "segm", "bbox":
        if task in results:
            return "AP", float(results[task]["AP"])
    return "AR@100", float(results.get("proposal_recall", {}).get("AR@100", math.nan))
