"""Measuring the time and the peak memory of functions, on a CPU or a GPU."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..utils.observer import NULL_OBSERVER, Observer

_ROUND_SECONDS = 0.5


def get_synchronized_time(device: torch.device) -> float:
    """Return `time.perf_counter()` after the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_calls(function: Callable[[], Any], call_count: int, device: torch.device) -> float:
    """Return the mean seconds of `call_count` consecutive calls."""
    start_time = get_synchronized_time(device)
    for _ in range(call_count):
        function()
    return (get_synchronized_time(device) - start_time) / call_count


def time_interleaved(
    functions: Mapping[str, Callable[[], Any]],
    round_count: int,
    device: torch.device,
    *,
    warmup_call_count: int = 1,
    round_seconds: float | None = None,
    observer: Observer = NULL_OBSERVER,
) -> dict[str, list[float]]:
    """Time functions in alternation, so that varying machine load affects all of them equally.

    Args:
        functions: functions without arguments, by name.
        device: synchronized before and after each measurement.
        warmup_call_count: untimed calls of each function before the first round.
        round_seconds: how long each function is repeated in a round; by default 0.5.
    Returns:
        For each name, the mean seconds per call in each of the `round_count` rounds.
    """
    call_counts = {}
    for name, function in functions.items():
        time_calls(function, warmup_call_count, device)
        call_seconds = time_calls(function, 1, device)
        call_counts[name] = math.ceil((round_seconds or _ROUND_SECONDS) / call_seconds)
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for round_index in range(round_count):
        observer.progress("Timing", round_index, round_count)
        for name, function in functions.items():
            seconds[name].append(time_calls(function, call_counts[name], device))
    observer.progress("Timing", round_count, round_count)
    return seconds


def summarize_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Return the median, minimum and maximum of the ratios of paired measurements."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return [statistics.median(ratios), min(ratios), max(ratios)]


def measure_peak_memory(function: Callable[[], Any], device: torch.device) -> int:
    """Return the peak bytes that torch allocates on `device` in a call, above those before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise it logs an error without a GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
