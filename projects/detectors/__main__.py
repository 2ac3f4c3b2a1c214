"""Train, evaluate and time ERPN and the other detectors. Repeating the command resumes it."""

import logging
import statistics
from pathlib import Path
from typing import Any

from erpn_d2.comparison import Workload, build_baseline_config, summarize_ratios, time_interleaved
from erpn_d2.engine import DatasetSource, Run, load_config, train

from ..common import DEFAULT_PRESET, PrintingObserver, build_schedule_overrides, create_parser
from . import CONFIG_PATHS, setup_environment
from .report import Measurement, format_report, plot_ap_against_time

_PRESET_NAMES = ("erpn_R_18", "erpn_R_50", "erpn_DINOv2_S")
_BASELINE_NAMES = ("stock", "stock-light")
_MODEL_NAMES = (*_PRESET_NAMES, *_BASELINE_NAMES, *CONFIG_PATHS)
_ROUND_COUNT = 7


def get_config_source(name: str, short_edge: int) -> Any:
    if name in _BASELINE_NAMES:
        return build_baseline_config(load_config(DEFAULT_PRESET), name, short_edge)
    return CONFIG_PATHS.get(name, f"{name}.yaml")


def measure_runs(runs: dict[str, Run], dataset_name: str) -> dict[str, Measurement]:
    """Time the accelerated models in alternation. The ratios are over the first model's time."""
    workloads = {
        name: Workload.from_run(run, dataset_name=dataset_name) for name, run in runs.items()
    }
    reference_name, reference = next(iter(workloads.items()))
    seconds = time_interleaved(
        {name: workload.run_inference for name, workload in workloads.items()},
        _ROUND_COUNT,
        reference.device,
        warmup_call_count=reference.warmup_call_count,
    )
    return {
        name: Measurement(
            run.results["bbox"]["AP"],
            run.results["bbox"]["AP50"],
            statistics.median(seconds[name]),
            summarize_ratios(seconds[name], seconds[reference_name]),
        )
        for name, run in runs.items()
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", help="a dataset")
    parser.add_argument("output", type=Path, help="a directory for the runs, a table and a plot")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="for all models")
    parser.add_argument("--only", nargs="+", choices=_MODEL_NAMES, default=_MODEL_NAMES)
    parser.add_argument("--splits", nargs=2, default=(None, None), metavar=("TRAIN", "EVAL"))
    parser.add_argument("--steps", type=int, default=600, help="training iterations")
    parser.add_argument("--short-side", type=int, default=320, help="the input's short edge")
    parser.add_argument("--train-only", action="store_true", help="write no table and no plot")
    args = parser.parse_intermixed_args()
    is_resumed = any((args.output / name).is_dir() for name in _MODEL_NAMES)
    if not is_resumed and any(args.output.glob("*")):
        parser.error(f"{args.output} is not empty. Pass another output directory.")

    setup_environment()
    logging.getLogger("fvcore").setLevel(logging.ERROR)  # it lists each untrained layer
    dataset, observer, runs, diverged_names = DatasetSource(args.data), PrintingObserver(), {}, []
    for name in args.only:
        observer.note(name)
        try:
            runs[name] = train(
                dataset,
                args.output / name,
                [*build_schedule_overrides(args.steps, args.short_side, None), *args.overrides],
                config=get_config_source(name, args.short_side),
                train_split=args.splits[0],
                split=args.splits[1],
                resume=True,
                observer=observer,
            )
        except FloatingPointError as error:
            observer.note(f"{name}: {error}")
            diverged_names.append(name)
    if args.train_only or not runs:
        return
    measurements = measure_runs(
        runs, dataset.register_eval_set(dataset.resolve_splits(*args.splits))
    )
    report = format_report(measurements, diverged_names)
    (args.output / "detectors.md").write_text(report)
    plot_ap_against_time(measurements, args.output / "detectors.png")
    print(f"\n{report}\nWrote detectors.md and detectors.png to {args.output}")


if __name__ == "__main__":
    main()
