"""Selecting the device and the data loader's worker processes."""

import os
import sys
from typing import Any

import torch
from detectron2.data.common import AspectRatioGroupedDataset
from torch.utils.data import DataLoader

_MAX_WORKERS = 16


def resolve_device(name: str | None = None) -> str:
    """Return `name` if that device exists. By default, return "cuda" if available, else "cpu"."""
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not has_device(name):
        raise ValueError(
            f"Device {name} is not available: torch finds {torch.cuda.device_count()} GPUs."
        )
    return name


def has_device(name: str) -> bool:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"The device must be cpu, cuda or cuda:N, got {name!r}") from None
    return device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()


def select_worker_count(device: str) -> int:
    """Return the number of loader workers. On a CPU they would take cores from the model."""
    if device == "cpu":
        return 0
    core_count = count_available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(_MAX_WORKERS, core_count - 1))  # one core launches the kernels


def count_available_cores() -> int:
    """Count the cores in this process's affinity mask, which a scheduler such as Slurm limits."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def set_fork_context(loader: Any) -> Any:
    """Make `loader` fork its workers on Linux, and return it.

    With Python 3.14's default start method, each worker imports torch and reruns the user's script.
    """
    inner = loader.dataset if isinstance(loader, AspectRatioGroupedDataset) else loader
    if sys.platform == "linux" and isinstance(inner, DataLoader) and inner.num_workers:
        inner.multiprocessing_context = inner.multiprocessing_context or "fork"
    return loader
