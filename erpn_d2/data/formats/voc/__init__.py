"""The Pascal VOC format: one XML file per image."""

from .builtin import load_builtin_voc_split
from .reader import VOCReader

__all__ = ["VOCReader", "load_builtin_voc_split"]
