"""SPP-net: He, Zhang, Ren and Sun (2014)."""

from .. import load_detectors


def setup_environment() -> None:
    load_detectors(__name__)
