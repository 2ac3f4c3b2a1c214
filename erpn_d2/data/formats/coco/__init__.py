"""The COCO format: one JSON file per split."""

from .reader import COCOReader

__all__ = ["COCOReader"]
