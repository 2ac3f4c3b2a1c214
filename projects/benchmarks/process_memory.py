"""Measuring resident memory on Linux, in a new process so that no earlier allocation counts."""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def read_resident_mebibytes(field: str) -> float:
    """Read "VmRSS", the current resident set size, or "VmHWM", its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def reset_resident_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def run_in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, logging.disable, (logging.WARNING,)) as pool:
        return pool.submit(function, *arguments).result()
