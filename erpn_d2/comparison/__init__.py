"""Comparing ERPN with Faster R-CNN baselines under equal conditions, and benchmarking models."""

from .. import plugin  # noqa: F401  (the command line defers this import)
from .baselines import build_baseline_config
from .benchmark import measure_speed
from .pipeline import compare
from .profiling import measure_peak_memory, summarize_ratios, time_interleaved
from .workload import Workload

__all__ = [
    "Workload",
    "build_baseline_config",
    "compare",
    "measure_peak_memory",
    "measure_speed",
    "summarize_ratios",
    "time_interleaved",
]
