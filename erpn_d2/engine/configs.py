"""The public location of `PRESETS`, the directory of the shipped configs."""

from ..config.presets import PRESETS

__all__ = ["PRESETS"]
