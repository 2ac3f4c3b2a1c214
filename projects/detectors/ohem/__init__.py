"""Online hard example mining: Shrivastava, Gupta and Girshick (2016)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
