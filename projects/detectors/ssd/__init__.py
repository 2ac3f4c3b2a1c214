"""SSD: Liu et al. (2016)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
