"""Other detectors, one package each. As DETECTRON2_ENV_MODULE, this package loads all of them."""

import importlib
from pathlib import Path

from erpn_d2 import setup_environment as setup_plugin

CONFIG_PATHS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*/*.yaml"))}


def load_detectors(*package_names: str) -> None:
    """Add the plugin's config keys, and register its modules and those of the given packages."""
    setup_plugin()
    for name in package_names:
        importlib.import_module(f"{name}.modeling")


def setup_environment() -> None:
    load_detectors(*(f"{__name__}.{name}" for name in CONFIG_PATHS))
