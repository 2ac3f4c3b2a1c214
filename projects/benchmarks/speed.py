"""Benchmark the speed and memory of a preset and a Faster R-CNN FPN baseline at one input size."""

import argparse
import copy
import functools
import logging
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from erpn_d2.comparison import (
    Workload,
    build_baseline_config,
    measure_speed,
    summarize_ratios,
    time_interleaved,
)
from erpn_d2.data import write_synthetic_dataset
from erpn_d2.engine import DatasetSource, load_config

from ..common import (
    DEFAULT_PRESET,
    build_schedule_overrides,
    create_parser,
    format_ratio,
    format_table,
    get_default_device,
)
from .process_memory import read_resident_mebibytes, reset_resident_peak, run_in_new_process

_SYNTHETIC_IMAGE_COUNT = 16
_MAX_ITER = 90_000  # exceeds the SVM's period, so that a refit is amortized over a whole period
_TASK_LABELS = {
    "inference": "Inference, only ERPN accelerated, ms",
    "accelerated_inference": "Inference, both accelerated, ms",
    "batched_inference": "Batched inference, only ERPN accelerated, ms per image",
    "plain_inference": "Inference, neither accelerated, ms",
    "backbone": "Accelerated baseline and ERPN's backbone only, ms",
    "step": "Training step, ms",
}


class Row(NamedTuple):
    baseline: float | None
    erpn: float
    ratio: str


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--data", help="a dataset (default: a synthetic one)")
    parser.add_argument("--preset", default=DEFAULT_PRESET)
    parser.add_argument(
        "--rival", dest="baseline", choices=("stock", "stock-light"), default="stock"
    )
    parser.add_argument("--speed-only", action="store_true", help="skip memory and SVM overhead")
    parser.add_argument("--inference-only", action="store_true", help="also skip training")
    parser.add_argument("--rival-preset", dest="baseline_preset", help="for another backbone")
    parser.add_argument("--rival-size", dest="baseline_size", nargs=2, type=int, metavar=("H", "W"))
    parser.add_argument(
        "--weights",
        nargs=2,
        metavar=("ERPN", "BASELINE"),
        help="checkpoints trained on --data (default: ImageNet backbones and untrained heads)",
    )
    parser.add_argument("--size", nargs=2, type=int, default=(600, 800), metavar=("H", "W"))
    parser.add_argument("--device", default=get_default_device())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="for both models")
    return parser.parse_args()


def build_workload(args: argparse.Namespace, is_baseline: bool) -> Workload:
    preset = (is_baseline and args.baseline_preset) or args.preset
    size = (is_baseline and args.baseline_size) or args.size
    dataset, config = DatasetSource(args.data), load_config(preset)
    dataset_name = next(iter(dataset.dataset_names.values()))
    schedule = build_schedule_overrides(_MAX_ITER, min(size))
    config.merge_overrides([*schedule, "MODEL.DEVICE", args.device])
    if is_baseline:
        config = build_baseline_config(config, args.baseline)
    config.merge_overrides(args.overrides)
    config.num_classes, config.train_datasets = len(dataset.classes), dataset_name
    if args.weights:
        config.weights = args.weights[is_baseline]
    return Workload.from_config(config, dataset_name, tuple(size))


def benchmark_speed(
    baseline: Workload, erpn: Workload, round_count: int, inference_only: bool
) -> dict[str, Row]:
    """Return a row for each task: those of `erpn compare`, and two more."""
    workloads = {"erpn": erpn, "baseline": baseline}
    additional_tasks: dict[str, dict[str, Callable[[], None]]] = {
        "plain_inference": {
            name: functools.partial(workload.run_inference, 1, workload.model)
            for name, workload in workloads.items()
        },
        "backbone": {"erpn": erpn.build_backbone_step(), "baseline": baseline.run_inference},
    }
    if inference_only:
        speed: dict[str, dict[str, Any]] = {name: {} for name in workloads}
        additional_tasks["accelerated_inference"] = {
            name: workload.run_inference for name, workload in workloads.items()
        }
    else:
        speed = measure_speed(workloads, round_count)
    for task, functions in additional_tasks.items():
        seconds = time_interleaved(
            functions, round_count, erpn.device, warmup_call_count=erpn.warmup_call_count
        )
        for name, values in seconds.items():
            speed[name][f"{task}_seconds"] = statistics.median(values)
            speed[name][f"{task}_ratio"] = summarize_ratios(values, seconds["erpn"])
    return {
        task: Row(
            1e3 * speed["baseline"][f"{task}_seconds"],
            1e3 * speed["erpn"][f"{task}_seconds"],
            format_ratio(*speed["baseline"][f"{task}_ratio"]),
        )
        for task in _TASK_LABELS
        if f"{task}_seconds" in speed["erpn"]
    }


def build_proposal_step(workload: Workload, is_training: bool, use_svm: bool) -> Callable[[], None]:
    """Return a function that runs the proposal generator's forward pass on cached features."""
    model = workload.model
    generator = copy.deepcopy(model.proposal_generator).train(is_training).requires_grad_(False)
    if not use_svm:
        generator.refiner = None
    batch = workload.records[: workload.config.batch_size if is_training else 1]
    with torch.no_grad():
        images = model.preprocess_image(batch)
        features = model.backbone(images.tensor)
    gt_instances = [record["instances"].to(model.device) for record in batch]

    def generate_proposals() -> None:
        with workload.storage:
            generator(images, features, gt_instances)

    return generate_proposals


def measure_svm_seconds(erpn: Workload, is_training: bool, round_count: int) -> float:
    """Return the SVM's overhead per step, which is below the noise of timing the whole model."""
    functions = {
        "on": build_proposal_step(erpn, is_training, use_svm=True),
        "off": build_proposal_step(erpn, is_training, use_svm=False),
    }
    seconds = time_interleaved(functions, round_count, erpn.device)
    refit_seconds = erpn.measure_refit_seconds() if is_training else 0
    return statistics.median(seconds["on"]) - statistics.median(seconds["off"]) + refit_seconds


def measure_tensor_mebibytes(workload: Workload, is_baseline: bool, is_training: bool) -> float:
    if is_training:
        return workload.measure_training_memory() / 2**20
    return workload.measure_inference_memory(is_accelerated=not is_baseline) / 2**20


def measure_process_mebibytes(
    args: argparse.Namespace, is_baseline: bool, is_training: bool
) -> float:
    """Return the peak resident memory. Call this in a new process."""
    workload = build_workload(args, is_baseline)
    if is_training:
        model = workload.training_step.model
    else:
        model = workload.model if is_baseline else workload.accelerated_model
    del workload.model  # a real process has one copy of the model
    reset_resident_peak()  # excludes loading the checkpoint
    for _ in range(2):  # the second step includes the optimizer state
        workload.run_training_step() if is_training else workload.run_inference(model=model)
    if is_training:
        workload.refit_svm()
    return read_resident_mebibytes("VmHWM")


def run_benchmark(args: argparse.Namespace) -> dict[str, Row]:
    """Return the rows of the table, by label."""
    baseline, erpn = build_workload(args, True), build_workload(args, False)
    speed_rows = benchmark_speed(baseline, erpn, args.rounds, args.inference_only)
    rows = {_TASK_LABELS[task]: row for task, row in speed_rows.items()}
    if args.speed_only or args.inference_only:
        return rows
    for workload in baseline, erpn:
        workload.disable_compilation()
    for phase, task in ("Inference", "plain_inference"), ("Training", "step"):
        is_training = phase == "Training"
        svm_milliseconds = 1e3 * measure_svm_seconds(erpn, is_training, args.rounds)
        fraction = svm_milliseconds / speed_rows[task].erpn
        rows[f"{phase}, SVM overhead, ms"] = Row(None, svm_milliseconds, f"{fraction:.1%} of ERPN")
        peaks = {
            "tensors": [
                measure_tensor_mebibytes(workload, workload is baseline, is_training)
                for workload in (baseline, erpn)
            ]
        }
        if erpn.device.type == "cpu":
            peaks["whole process"] = [
                run_in_new_process(measure_process_mebibytes, args, is_baseline, is_training)
                for is_baseline in (True, False)
            ]
        for scope, (baseline_peak, erpn_peak) in peaks.items():
            ratio = f"{erpn_peak / baseline_peak:.2f} of baseline"
            rows[f"{phase}, peak memory, {scope}, MiB"] = Row(baseline_peak, erpn_peak, ratio)
    return rows


def main() -> None:
    args = parse_arguments()
    logging.disable(logging.WARNING)
    height, width = args.size
    with tempfile.TemporaryDirectory() as directory:
        if args.data is None:
            args.data = Path(directory)
            write_synthetic_dataset(args.data, {"train": _SYNTHETIC_IMAGE_COUNT}, height, width)
        rows = [[label, *row] for label, row in run_benchmark(args).items()]
    weights = "trained weights" if args.weights else "UNTRAINED heads"
    print(f"{height}x{width}, {args.device}, {torch.get_num_threads()} threads, {weights}\n")
    print(format_table(["", args.baseline, "ERPN", "Ratio"], rows, precision=1))


if __name__ == "__main__":
    main()
