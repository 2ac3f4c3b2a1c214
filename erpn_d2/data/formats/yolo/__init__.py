"""The YOLO format: one text file per image, with normalized coordinates."""

from .reader import YOLOReader

__all__ = ["YOLOReader"]
