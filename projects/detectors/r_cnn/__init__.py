"""R-CNN: Girshick, Donahue, Darrell and Malik (2014)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
