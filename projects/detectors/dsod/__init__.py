"""DSOD: Shen et al. (2017)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
