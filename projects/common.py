"""Settings, command-line parsing and output formatting that the projects share."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from tabulate import tabulate
from torch import nn

from erpn_d2 import register_dataset
from erpn_d2.engine import Observer, Run
from erpn_d2.engine.configs import PRESETS

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_PRESET = str(PRESETS / "erpn_R_18.yaml")


class PrintingObserver(Observer):
    """Prints the summary, the warnings, and the progress at each tenth of a task."""

    def facts(self, facts: dict[str, str]) -> None:
        print(tabulate(facts.items(), tablefmt="plain"), flush=True)

    def note(self, text: str) -> None:
        print(text, flush=True)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        if done % max(1, total // 10) == 0:
            print(f"{task} {done}/{total} {detail}", flush=True)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a parser whose usage line shows the `python -m` command."""
    spec = sys.modules["__main__"].__spec__
    command = f"python -m {spec.name.removesuffix('.__main__')}" if spec else None
    return argparse.ArgumentParser(command, description=description)


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def flatten_overrides(values: Mapping[str, Any]) -> list[Any]:
    """Convert `{KEY: VALUE}` to Detectron2's `[KEY, VALUE, ...]`."""
    return list(itertools.chain(*values.items()))


def build_schedule_overrides(
    max_iter: int, short_edge: int, learning_rate: float | None = 0.01
) -> list[Any]:
    """At 600 iterations and a short edge of 320, this is the BCCD protocol of docs/results.md.

    Args:
        learning_rate: for SGD. None leaves the optimizer and the decay to `train`.
    """
    milestones = {round(0.75 * max_iter), round(0.92 * max_iter)} - {max_iter}
    sgd = {"SOLVER.BASE_LR": learning_rate, "SOLVER.STEPS": tuple(sorted(milestones))}
    return flatten_overrides(
        {
            "INPUT.MIN_SIZE_TRAIN": (short_edge,),
            "INPUT.MIN_SIZE_TEST": short_edge,
            "INPUT.MAX_SIZE_TRAIN": short_edge * 5 // 3,
            "INPUT.MAX_SIZE_TEST": short_edge * 5 // 3,
            "SOLVER.IMS_PER_BATCH": 2,
            "SOLVER.MAX_ITER": max_iter,
            "SOLVER.WARMUP_ITERS": max_iter // 6,
            "SEED": 1,
            **(sgd if learning_rate else {}),
        }
    )


def register_splits(path: str, *splits: str) -> list[str]:
    """Register a dataset, and return the `DatasetCatalog` name of each split."""
    dataset_names = register_dataset("dataset", path)
    for split in set(splits) - dataset_names.keys():
        sys.exit(f"The split must be one of {', '.join(dataset_names)}, got {split!r}.")
    return [dataset_names[split] for split in splits]


def load_run(directory: str, overrides: Sequence[Any] = ()) -> tuple[CfgNode, nn.Module]:
    """Return the config and the trained model, in eval mode, of a run from a YAML config."""
    run = Run.open(directory)
    config = run.load_config(overrides)
    return config.cfg, run.load_model(config)


def format_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], precision: int | None = None
) -> str:
    """Format a Markdown table. Without `precision`, the cells are shown unchanged."""
    options: Any = {"floatfmt": f".{precision}f"} if precision else {"disable_numparse": True}
    return tabulate(rows, headers, tablefmt="github", **options)


def format_ratio(median: float, minimum: float, maximum: float) -> str:
    return f"{median:.1f}x ({minimum:.1f} to {maximum:.1f})"
