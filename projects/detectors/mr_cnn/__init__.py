"""MR-CNN, the multi-region CNN: Gidaris and Komodakis (2015)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
