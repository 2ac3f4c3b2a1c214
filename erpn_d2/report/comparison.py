"""The HTML report that compares one model with baselines (comparison.html)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ..evaluation.bootstrap import Bootstrap, Interval
from ..evaluation.matches import Matches
from ..utils.files import PathLike
from .chart import Chart
from .metric_charts import build_comparison_charts
from .palette import TEXT_COLOR, get_color
from .rendering import encode_jpeg, is_finite, write_html
from .verdict import describe_difference, describe_training_failure, has_learned

_MAX_CLASS_ROWS = 500
_METRICS = ("AP", "AP50", "AR@10", "AR@100")
_COSTS = (  # (field of Contender, row heading, factor that converts to the heading's unit)
    ("inference_seconds", "Inference, ms", 1e3),
    ("accelerated_inference_seconds", "Inference, all accelerated, ms", 1e3),
    ("step_seconds", "Training iteration, ms", 1e3),
    ("training_seconds", "Training, min", 1 / 60),
    ("peak_memory_bytes", "Peak memory, MiB", 2**-20),
)


@dataclass
class Contender:
    """One model's measurements. All fields but `name` are optional."""

    name: str
    matches: Matches | None = None  # `DetectionRecorder.matches` or `Matches.load(path)`
    inference_seconds: float | None = None  # per image
    step_seconds: float | None = None  # per training iteration
    training_seconds: float | None = None  # in total
    peak_memory_bytes: float | None = None
    stage_seconds: Mapping[str, float] = field(default_factory=dict)  # per image, in stage order
    progress: Sequence[tuple[float, float]] = ()  # (elapsed training seconds, AP)
    trained: bool = True  # if false, the report warns that the weights are untrained
    equal_time_ap: float | None = None  # of a full schedule in the first model's training time
    accelerated_inference_seconds: float | None = None  # per image, after `accelerate`
    # By name of a time field: its ratio to the first model's, if that was measured in rounds.
    ratios: Mapping[str, float] = field(default_factory=dict)
    optimizer: str | None = None  # with its learning rate
    diverged: Sequence[str] = ()  # likewise, for each run that diverged


def write_comparison(
    path: PathLike,
    *,
    title: str,
    facts: Mapping[str, str],
    contenders: Sequence[Contender],
    resamples: int = 500,
    pictures: Mapping[str, Mapping[str, np.ndarray]] = {},
) -> Bootstrap | None:
    """Write a self-contained HTML report that compares the first model with each of the others.

    Args:
        path: the output file.
        title: the heading. Like every other string, it is HTML-escaped.
        facts: labels and values for the summary under the heading.
        contenders: the model, then its baselines. Metrics, curves and intervals are computed from
            their `matches`, which must be from the same images. Without matches, the report shows
            only costs.
        resamples: the number of bootstrap resamples.
        pictures: (H, W, 3) uint8 images to show side by side, by file name and then by title.

    Returns:
        The bootstrap of the report's intervals, or None if no model has matches.
    """
    names = [model.name for model in contenders]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"contenders must be non-empty and have unique names, got {names}")
    colors = {name: get_color(index) for index, name in enumerate(names)}
    matches = {model.name: model.matches for model in contenders if model.matches is not None}
    bootstrap = Bootstrap(matches, resamples) if matches else None
    intervals = _compute_intervals(bootstrap) if bootstrap else {}
    write_html(
        path,
        "comparison.html",
        title=title,
        summary=facts,
        colors=colors,
        verdict=describe_comparison(contenders, bootstrap),
        optimizers={model.name: model.optimizer for model in contenders if model.optimizer},
        class_aps=_build_class_table(matches),
        pictures={
            name: {title: encode_jpeg(Image.fromarray(image)) for title, image in row.items()}
            for name, row in pictures.items()
        },
        untrained_names=[model.name for model in contenders if not model.trained],
        intervals=intervals,
        differences=_build_differences(bootstrap, names[0], colors) if bootstrap else [],
        costs=_build_cost_table(contenders),
        stages=_build_stage_bars(contenders),
        charts=[
            *_build_inference_time_charts(contenders, intervals.get("AP", {}), colors),
            *_build_training_time_charts(contenders, intervals.get("AP", {}), colors),
            *build_comparison_charts(matches, colors),
        ],
        resample_count=resamples,
        image_count=max((len(m.image_ids) for m in matches.values()), default=0),
    )
    return bootstrap


def describe_comparison(models: Sequence[Contender], bootstrap: Bootstrap | None) -> list[str]:
    """Return the sentences that compare the first model with each other one, and any failures."""
    metrics = {name: m for name, m in (bootstrap.metrics if bootstrap else {}).items() if "AP" in m}
    ap50s = {name: float(values["AP50"][0]) for name, values in metrics.items()}
    model, *baselines = models
    sentences = [describe_training_failure(m.name, ap50s.get(m.name), m.diverged) for m in models]
    for baseline in baselines:
        difference = None
        if bootstrap and has_learned(ap50s.get(baseline.name)) and model.name in metrics:
            difference = bootstrap.interval(model.name, "AP", minus=baseline.name)
        ratio = _get_ratio(baseline, model, "accelerated_inference_seconds")
        ratio = ratio if is_finite(ratio) else _get_ratio(baseline, model, "inference_seconds")
        sentences.append(
            describe_difference(
                model.name, baseline.name, difference, ratio if is_finite(ratio) else None
            )
        )
    return list(filter(None, sentences))


def _get_ratio(model: Contender, reference: Contender, field_name: str) -> float:
    cost, reference_cost = (getattr(m, field_name) or math.nan for m in (model, reference))
    return model.ratios.get(field_name, cost / reference_cost)


def _build_class_table(models: Mapping[str, Matches]) -> dict[str, dict[str, float]]:
    """Return class name -> model name -> AP, by ascending AP of the first model."""
    aps = {
        name: m.compute_precision().mean(axis=(1, 2))
        for name, m in models.items()
        if m.has_detections
    }
    if not aps:
        return {}
    class_names = next(iter(models.values())).class_names
    return {
        str(class_names[index]): {name: float(values[index]) for name, values in aps.items()}
        for index in np.argsort(next(iter(aps.values())), kind="stable")[:_MAX_CLASS_ROWS]
    }


def _compute_intervals(bootstrap: Bootstrap) -> dict[str, dict[str, Interval]]:
    """Return metric name -> model name -> interval, for the models that have the metric."""
    intervals = {}
    for metric in _METRICS:
        if names := [name for name, metrics in bootstrap.metrics.items() if metric in metrics]:
            intervals[metric] = {name: bootstrap.interval(name, metric) for name in names}
    return intervals


def _build_differences(
    bootstrap: Bootstrap, model: str, colors: Mapping[str, str]
) -> list[tuple[Chart, dict[str, Interval]]]:
    """For each baseline, plot and return the intervals of `model` minus that baseline."""
    differences = []
    for baseline, baseline_metrics in bootstrap.metrics.items():
        metrics = [name for name in bootstrap.metrics.get(model, ()) if name in baseline_metrics]
        if baseline == model or not metrics:
            continue
        intervals = {name: bootstrap.interval(model, name, minus=baseline) for name in metrics}
        chart = Chart(f"{model} minus {baseline}")
        with chart.open_axes("difference (percentage points)", "", height=1.9) as axes:
            axes.axvline(0, color=TEXT_COLOR, linewidth=1)
            for metric, (value, low, high) in intervals.items():
                axes.plot([low, high], [metric] * 2, color=colors[baseline], linewidth=3, alpha=0.5)
                axes.plot([value], [metric], "o", color=colors[baseline], markersize=7)
            axes.set_ylim(len(metrics) - 0.5, -0.5)
        differences.append((chart, intervals))
    return differences


def _build_cost_table(models: Sequence[Contender]) -> dict[str, dict[str, tuple[float, float]]]:
    """Return row heading -> model name -> (cost, ratio to the first model's cost)."""
    table = {}
    for field_name, heading, factor in _COSTS:
        row = {
            model.name: (cost * factor, _get_ratio(model, models[0], field_name))
            for model in models
            if is_finite(cost := getattr(model, field_name))
        }
        if row:
            table[heading] = row
    return table


def _build_stage_bars(models: Sequence[Contender]) -> dict[str, Any]:
    milliseconds = {}  # model name -> stage name -> time
    for model in models:
        times = {
            stage: 1e3 * time for stage, time in model.stage_seconds.items() if is_finite(time)
        }
        if sum(times.values()) > 0:
            milliseconds[model.name] = times
    stages = dict.fromkeys(stage for times in milliseconds.values() for stage in times)
    return {
        "milliseconds": milliseconds,
        # The first colors of the palette identify the models.
        "colors": {stage: get_color(len(models) + index) for index, stage in enumerate(stages)},
        "max_total": max((sum(times.values()) for times in milliseconds.values()), default=0),
    }


def _build_inference_time_charts(
    models: Sequence[Contender], ap_intervals: Mapping[str, Interval], colors: Mapping[str, str]
) -> list[Chart]:
    milliseconds = {
        model.name: 1e3 * (model.inference_seconds or 0)
        for model in models
        if model.name in ap_intervals and is_finite(model.inference_seconds)
    }
    if not milliseconds:
        return []
    chart = Chart(
        "AP vs. inference time", "Upper left is better. Lines are 95% confidence intervals."
    )
    with chart.open_axes("inference time (ms per image)", "AP") as axes:
        for name, time in milliseconds.items():
            ap, low, high = ap_intervals[name]
            axes.plot([time, time], [low, high], color=colors[name], linewidth=3, alpha=0.5)
            chart.plot_line(axes, [time], [ap], name, colors[name], markersize=8)
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    return [chart]


def _build_training_time_charts(
    models: Sequence[Contender], ap_intervals: Mapping[str, Interval], colors: Mapping[str, str]
) -> list[Chart]:
    curves = {model.name: dict(model.progress) for model in models}  # each seconds -> AP
    for model in models:
        if model.name in ap_intervals and model.training_seconds:
            curves[model.name][model.training_seconds] = ap_intervals[model.name].value
    if not any(curves.values()):
        return []
    chart, time_budget = Chart("AP vs. training time"), models[0].training_seconds
    with chart.open_axes("training time (min)", "AP") as axes:
        for name, curve in curves.items():
            if curve:
                seconds, ap = np.array(sorted(curve.items()), float).T
                chart.plot_line(axes, seconds / 60, ap, name, colors[name], markersize=6)
        for model in models:
            if time_budget and model.equal_time_ap is not None and is_finite(model.equal_time_ap):
                axes.plot(
                    time_budget / 60,
                    model.equal_time_ap,
                    "X",
                    color=colors[model.name],
                    markersize=8,
                )
                chart.caption = (
                    f"A cross is the AP of a full schedule in {models[0].name}'s training time."
                )
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    return [chart]
