"""The optimizer and the weight averaging of the default training recipe."""

from .averaging import WeightAveragingHook
from .optimizer import ClippedAdamW, build_optimizer, get_parameter_groups

__all__ = ["ClippedAdamW", "WeightAveragingHook", "build_optimizer", "get_parameter_groups"]
