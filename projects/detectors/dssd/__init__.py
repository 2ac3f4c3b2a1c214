"""DSSD: Fu, Liu, Ranga, Tyagi and Berg (2017)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
