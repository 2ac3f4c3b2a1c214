"""The `erpn compare` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import Compile, Data, Device, Split, TrainSplit, Trust
from .terminal import TerminalObserver, print_message, print_table

_TASK_LABELS = {
    "inference": "Inference, ms",
    "accelerated_inference": "Inference, all accelerated, ms",
    "batched_inference": "Batched inference, ms per image",
    "step": "Training step, ms",
}


def run_command(
    data: Data,
    output: Annotated[
        Path, Option(metavar="DIR", help="A new directory, or that of a comparison to resume.")
    ],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY VALUE]...", help="For all models.")
    ] = None,
    config_file: Annotated[
        Path | None,
        Option(help="ERPN's YAML config, or a preset's name.", show_default="erpn_R_18.yaml"),
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        Option(
            metavar="CONFIG",
            help="Add the model and weights of a Detectron2 config, or of a model zoo name. "
            "Repeatable.",
        ),
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Training iterations.", show_default="by dataset size")
    ] = None,
    lr: Annotated[
        list[float] | None,
        Option(
            help="A learning rate for SGD. If repeated, each model keeps the one with its best AP.",
            show_default="the AdamW and the SGD of erpn train",
        ),
    ] = None,
    equal_time: Annotated[
        bool, Option("--equal-time", help="Also train the baselines for ERPN's training time.")
    ] = False,
    speed_only: Annotated[bool, Option("--speed-only", help="Benchmark untrained models.")] = False,
    train_split: TrainSplit = None,
    split: Split = None,
    device: Device = None,
    compile: Compile = None,
    resume: Annotated[
        bool, Option("--resume", help="Optional: a comparison in --output is always resumed.")
    ] = False,
    trust: Trust = False,
) -> None:
    """Train, evaluate and benchmark ERPN, two Faster R-CNN baselines and any others."""
    from ..comparison import compare
    from ..comparison.results import COMPARED_METRICS, COMPARISON_REPORT_FILE

    with TerminalObserver() as observer:
        results = compare(
            data,
            output,
            overrides or (),
            config=config_file,
            baselines=baseline or (),
            steps=steps,
            learning_rates=lr or (),
            equal_time=equal_time,
            speed_only=speed_only,
            device=device,
            compile=compile,
            train_split=train_split,
            split=split,
            trust=trust,
            observer=observer,
        )
    entries = list(results.values())
    rows = [] if speed_only else _build_accuracy_rows(entries, COMPARED_METRICS)
    rows += _build_benchmark_rows(entries)
    print_message("\n".join(["", *entries[0]["verdict"]]))
    print_table(["Untrained weights" if speed_only else "", *results], rows)
    print_message(f"\nReport: {output / COMPARISON_REPORT_FILE}")


def _build_accuracy_rows(entries: list[dict[str, Any]], metrics: Iterable[str]) -> list[list[Any]]:
    erpn, *baselines = entries
    rows = []
    for metric in metrics:
        differences = [
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*entry["erpn_lead"][metric])
            if entry.get("erpn_lead", {}).get(metric)
            else None
            for entry in baselines
        ]
        rows.append([metric, *(entry[metric] for entry in entries)])
        rows.append(["  erpn - baseline, 95% CI", "", *differences])
    rows.append(["Optimizer", *(entry.get("optimizer") for entry in entries)])
    rows.append(
        ["Learning rate", *(f"{e['learning_rate']:g}" if e["trained"] else None for e in entries)]
    )
    if any("equal_time" in entry for entry in baselines):
        runs = [erpn, *(entry.get("equal_time", {}) for entry in baselines)]
        rows.append(["AP at equal training time", *(run.get("AP") for run in runs)])
        rows.append(["  iterations", *(run.get("steps") for run in runs)])
    return rows


def _build_benchmark_rows(entries: list[dict[str, Any]]) -> list[list[Any]]:
    erpn, *baselines = entries
    rows = []
    for task, label in _TASK_LABELS.items():
        if f"{task}_seconds" in erpn:
            ratios = ["{:.1f}x ({:.1f} to {:.1f})".format(*b[f"{task}_ratio"]) for b in baselines]
            rows.append([label, *(1e3 * entry[f"{task}_seconds"] for entry in entries)])
            rows.append(["  baseline / erpn", "", *ratios])
    peak_mebibytes = (entry["peak_memory_bytes"] // 2**20 for entry in entries)
    return [*rows, ["Peak training memory, MiB", *peak_mebibytes]]
