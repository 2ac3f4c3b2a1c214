"""Run the CUDA tests, two trainings and a speed benchmark, and write a Markdown report."""

import argparse
import itertools
import math
import os
import platform
import sys
import time
from pathlib import Path

import msgspec
import torch

from ..common import create_parser, get_default_device
from .inputs import prepare_data, prepare_weights
from .jobs import run_until_idle
from .report import format_report, list_failures
from .settings import Settings
from .stages import list_timed_jobs, list_untimed_jobs

_BYTES_PER_JOB = 4 * 2**30  # GPU memory that a compiled job holds while it waits, on average
_MEASUREMENT_TIMEOUT = 300  # seconds


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--data", help="a dataset (default: a synthetic one)")
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="DIRECTORY",
        help="contains resnet18.safetensors and resnet50.safetensors (default: weights from the "
        "Hugging Face hub or its cache; random weights if neither has them)",
    )
    parser.add_argument(
        "--device",
        default=get_default_device(),
        help="cuda or cpu (default: a GPU if there is one)",
    )
    default_output = time.strftime("output/gpu-check-%Y%m%d-%H%M%S")
    parser.add_argument("--output", type=Path, default=default_output, help="a new directory")
    parser.add_argument(
        "--timeout",
        type=float,
        default=math.inf,
        help="seconds after which unfinished stages are stopped, and the ready ones are timed",
    )
    args = parser.parse_args()
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"{args.output} is not empty. Pass another --output.")
    return args


def count_available_cores() -> int:
    """Count the cores in this process's affinity mask, which a scheduler such as Slurm limits."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def count_parallel_jobs(settings: Settings) -> int:
    """Return the number of timed jobs that compile concurrently."""
    if not settings.is_gpu:
        return count_available_cores()
    total_bytes = torch.cuda.get_device_properties(settings.device).total_memory
    return max(1, min(count_available_cores() + 2, total_bytes // _BYTES_PER_JOB))


def main() -> None:
    args, start_time = parse_arguments(), time.monotonic()
    args.output.mkdir(parents=True, exist_ok=True)
    settings = Settings(str(args.output.resolve()), args.device)
    inputs = f"{prepare_data(settings, args.data)}; {prepare_weights(settings, args.weights)}"
    settings.get_path("settings.json").write_bytes(msgspec.json.encode(settings))
    device_name = "NO GPU: a smoke test on a CPU, in float32"
    if settings.is_gpu:
        device_name = f"{torch.cuda.get_device_name(settings.device)}, in mixed precision"
    header = f"{device_name}; {count_available_cores()} cores; Python {platform.python_version()}; "
    header += f"torch {torch.__version__}; {inputs}."
    untimed_jobs = list_untimed_jobs(settings)
    timed_jobs = list_timed_jobs(settings, untimed_jobs)
    jobs, report_path = untimed_jobs | timed_jobs, settings.get_path("report.md")

    def write_report() -> None:
        elapsed = f"Elapsed time: {time.monotonic() - start_time:.0f} s."
        report_path.write_text(format_report(settings, f"{header} {elapsed}", jobs))

    print(f"{header}\nThe logs and the current report are in {args.output}.", flush=True)
    deadline = start_time + args.timeout
    try:
        for group in itertools.batched(timed_jobs.values(), count_parallel_jobs(settings)):
            run_until_idle([*untimed_jobs.values(), *group], deadline, write_report)
            for job in group:
                job.run_measurement(_MEASUREMENT_TIMEOUT)
                write_report()
    finally:
        for job in jobs.values():
            job.kill()
    print(f"\n{report_path.read_text()}\nWrote {report_path}")
    sys.exit(bool(list_failures(settings, jobs)))


if __name__ == "__main__":
    main()
