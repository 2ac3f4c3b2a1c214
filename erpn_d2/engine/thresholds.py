"""Evaluating a finished model on its validation images, to select its thresholds."""

import math

from detectron2.utils import comm
from torch import nn

from ..config.adapter import ConfigAdapter
from ..data.splits import DatasetSource, SplitSpec
from ..evaluation.matches import Matches
from ..evaluation.thresholds import select_thresholds
from ..run_directory import Run
from ..utils.observer import Observer
from .evaluation import evaluate_model

_MAX_IMAGES = 1000


def validate_final_model(
    run: Run,
    spec: SplitSpec,
    dataset: DatasetSource,
    config: ConfigAdapter,
    model: nn.Module,
    observer: Observer,
) -> None:
    """Set `run.thresholds` and `run.validation_ap`, unless the evaluation set is the only one."""
    from ..report import DetectionRecorder  # Matplotlib is slow to import

    run.thresholds = run.validation_ap = None
    if dataset.evaluates_on_validation_set(spec):
        return
    if name := dataset.register_validation_set(spec, _MAX_IMAGES):
        recorder = DetectionRecorder(name)
        results = evaluate_model(config, model, name, observer, extra_evaluators=[recorder])
        ap = results.get("bbox", {}).get("AP", math.nan)
        run.validation_ap = None if math.isnan(ap) else ap
        set_thresholds(run, recorder.matches, "validation images")


def set_thresholds(run: Run, matches: Matches, split: str) -> None:
    """Select the thresholds from `matches`, if `run` has none yet."""
    if run.thresholds is None and comm.is_main_process():
        run.thresholds = select_thresholds(matches, len(matches.class_names), split)
