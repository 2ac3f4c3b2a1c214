"""The steps of `erpn compare`: train, evaluate and benchmark the models, and write results."""

import json
import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from detectron2.utils import comm

from ..checkpoint.migrations import (
    REQUEST_FORMAT_VERSION,
    check_format_version,
    get_comparison_overrides,
)
from ..checkpoint.safe_loading import read_text
from ..config.backbone_selection import configure_backbone
from ..config.loading import ConfigSource, load_config
from ..config.overrides import apply_overrides
from ..config.yacs_adapter import YacsAdapter
from ..data.splits import DatasetSource
from ..run_directory import Run
from ..utils.checks import check_range
from ..utils.files import PathLike, check_output_directory, write_json
from ..utils.locking import lock_output
from ..utils.observer import NULL_OBSERVER, Observer
from .baselines import convert_to_yaml
from .benchmark import run_benchmark
from .custom_baselines import resolve_baseline_paths
from .pictures import draw_pictures
from .plan import ComparisonPlan
from .preflight import check_custom_baselines
from .profiling import time_calls
from .results import write_results
from .training import TrainingSweep

_REQUEST_FILE = "request.json"  # the settings that a resumed comparison must repeat


@lock_output
def compare(
    data: PathLike,
    output: PathLike,
    overrides: Sequence[Any] = (),
    *,
    config: ConfigSource = None,
    baselines: Sequence[PathLike] = (),
    steps: int | None = None,
    learning_rates: Sequence[float] = (),
    equal_time: bool = False,
    speed_only: bool = False,
    device: str | None = None,
    compile: bool | None = None,
    train_split: str | None = None,
    split: str | None = None,
    trust: bool = False,
    observer: Observer = NULL_OBSERVER,
) -> dict[str, Any]:
    """Compare the models "erpn", "stock", "stock-light" and `baselines`, as `erpn compare` does.

    Args:
        data: a dataset in any supported format.
        output: a new directory, or that of a comparison with the same settings, which is resumed.
        overrides: `KEY, VALUE` pairs, for all models. Those of the model itself, such as
            `MODEL.WEIGHTS`, do not apply to `baselines`.
        config: ERPN's YAML config, or a lazy preset.
        baselines: the YAML or lazy config files of further models, which are named after them.
            Each keeps its model and initial weights, and gets ERPN's input and solver.
        learning_rates: each model is trained at each, and keeps the one with its best validation
            AP. They are for SGD, unless the config names an optimizer. By default `train`'s
            recipe and its SGD.
        equal_time: also train each baseline for ERPN's training time.
        speed_only: benchmark untrained models, and train nothing.
        compile: compile the parts of each model that can be compiled.
        steps, device, train_split, split, trust, observer: as in `train`.
    Returns:
        The contents of results.json.
    """
    for learning_rate in learning_rates:
        check_range("--lr", learning_rate, 0, above=True)
    if speed_only and equal_time:
        raise ValueError("--equal-time cannot be used with --speed-only, which trains nothing.")
    if comm.get_world_size() > 1:
        raise ValueError(f"A comparison needs a world size of 1, got {comm.get_world_size()}.")
    baseline_paths = resolve_baseline_paths(baselines)
    output_directory = Path(output).expanduser()
    request_path = output_directory / _REQUEST_FILE
    stored_request = json.loads(read_text(request_path)) if request_path.is_file() else None
    migration_overrides = get_comparison_overrides(stored_request) if stored_request else []
    if stored_request is None:
        check_output_directory(output_directory, Path(data).expanduser())
    dataset = DatasetSource(data, reserves_validation=not (speed_only or migration_overrides))
    spec = dataset.resolve_splits(train_split, split)
    overrides = [*migration_overrides, *overrides]
    source, config = config, load_config(config)
    apply_overrides(config, overrides, steps, device, compile)
    configure_backbone(config)
    yaml_config, splits = convert_to_yaml(config, source), dataset.register_splits(spec)
    plan = ComparisonPlan(config, yaml_config, overrides, splits, baseline_paths, trust)
    request = {
        "data": str(dataset.path),
        "splits": [spec.train, spec.test],
        "config": config.dump(),
        "device": plan.resolved_config.device,
        "speed_only": speed_only,
    }
    if stored_request is not None:
        _check_request(request_path, stored_request, request, migration_overrides)

    sweep = TrainingSweep(
        plan.source_configs,
        dataset,
        train_split,
        split,
        output_directory,
        learning_rates if learning_rates or speed_only else plan.select_learning_rates(),
        plan.get_overrides,
        observer,
        trust,
    )
    check_custom_baselines(plan, sweep)
    summary = plan.summarize(sweep.learning_rates)
    if speed_only:
        summary["Weights"] = "UNTRAINED heads: the cost of NMS and RoIs may differ after training"
    observer.facts(summary)

    runs: dict[str, Run] = {}
    if speed_only:
        workloads = {name: plan.build_untrained_workload(name) for name in plan.source_configs}
    else:
        if seconds := _estimate_remaining_seconds(plan, sweep, equal_time):
            observer.note(f"Training and evaluation will take about {timedelta(seconds=seconds)}.")
        _write_request(output_directory, request)
        runs = {name: run for name in plan.source_configs if (run := sweep.train_best(name))}
        workloads = {
            name: plan.load_trained_workload(runs[name])
            if name in runs
            else plan.build_untrained_workload(name)
            for name in plan.source_configs
        }
    measurements = run_benchmark(workloads, observer)
    del workloads  # frees their memory for the equal-time runs
    _write_request(output_directory, request)
    equal_time_runs = {}
    for name in filter(runs.__contains__, plan.baseline_names) if equal_time else ():
        fraction = measurements["erpn"]["step_seconds"] / measurements[name]["step_seconds"]
        equal_time_runs[name] = sweep.train_equal_time(name, runs[name], fraction)
    for name, entry in measurements.items():
        entry["diverged"] = list(map(plan.describe_learning_rate, sweep.diverged[name]))
    pictures = draw_pictures(plan.splits.eval_name, runs)
    return write_results(output_directory, summary, runs, equal_time_runs, measurements, pictures)


def _check_request(
    path: Path, stored: dict[str, Any], request: dict[str, Any], migration_overrides: list[str]
) -> None:
    """Raise unless the `stored` contents of `path` are those of `request`."""
    if migration_overrides:
        config = YacsAdapter.from_tree(yaml.safe_load(stored["config"]), path)
        config.merge_overrides(migration_overrides)
        stored = stored | {"config": config.dump()}
    else:
        check_format_version(stored["format_version"], REQUEST_FORMAT_VERSION, path)
    if changed_keys := [key for key, value in request.items() if stored.get(key) != value]:
        raise ValueError(
            f"{path.parent} has a comparison with other settings ({', '.join(changed_keys)}). "
            "Repeat its command to resume it, or use another output directory."
        )


def _write_request(output_directory: Path, request: dict[str, Any]) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    if not (path := output_directory / _REQUEST_FILE).exists():
        write_json(path, {"format_version": REQUEST_FORMAT_VERSION, **request})


def _estimate_remaining_seconds(
    plan: ComparisonPlan, sweep: TrainingSweep, equal_time: bool
) -> int:
    """Estimate the time to train and evaluate the unfinished runs, by timing a few steps."""
    max_iter, image_count = plan.resolved_config.max_iter, plan.splits.eval_summary.image_count
    remaining = {name: sweep.count_remaining_iterations(name, max_iter) for name in sweep.configs}
    evaluation_counts = {name: len(counts) for name, counts in remaining.items()}
    for name in plan.baseline_names if equal_time else ():
        if not sweep.is_equal_time_finished(name):
            remaining["erpn"].append(max_iter)  # it trains for as long as ERPN does
            evaluation_counts[name] += 1
    seconds = 0.0
    for name in sweep.configs:
        if not remaining[name] and not evaluation_counts[name]:
            continue
        workload = plan.build_untrained_workload(name)
        for function, call_count in (
            (workload.run_training_step, sum(remaining[name])),
            (workload.run_inference, evaluation_counts[name] * image_count),
        ):
            for _ in range(workload.warmup_call_count):
                function()
            seconds += call_count * min(time_calls(function, 1, workload.device) for _ in range(2))
    return math.ceil(seconds)
