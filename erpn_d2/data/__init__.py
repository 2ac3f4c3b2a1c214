"""Dataset reading, registration and statistics."""

from .box_sizes import TrainingBoxSizes
from .catalog import register_dataset, register_subset
from .images import IMAGE_SUFFIXES, read_image
from .jitter import Jitter
from .summary import DatasetSummary, summarize
from .synthetic import write_synthetic_dataset

__all__ = [
    "IMAGE_SUFFIXES",
    "DatasetSummary",
    "Jitter",
    "TrainingBoxSizes",
    "read_image",
    "register_dataset",
    "register_subset",
    "summarize",
    "write_synthetic_dataset",
]
