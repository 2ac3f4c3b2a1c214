"""ERPN for Detectron2. Importing this package fills Detectron2's registries."""

import importlib
import os
import sys
from typing import Any

from .utils.garbage_collection import disable_gc

__version__ = "0.4.0"
__all__ = [
    "ProposalRecallEvaluator",
    "adapt",
    "add_erpn_config",
    "build_evaluator",
    "model_zoo",
    "modeling",
    "register_dataset",
    "setup_environment",
    "svm",
]


def setup_environment() -> None:
    """Add the plugin's keys to every `get_cfg()`.

    Detectron2 calls this if DETECTRON2_ENV_MODULE=erpn_d2. It may do so during the import of
    `plugin` below, so this function must be defined first.
    """
    from .config import add_erpn_config
    from .d2_compat import get_default_cfg

    add_erpn_config(get_default_cfg())


def _is_cli_process() -> bool:
    """Return True under `erpn` and `python -m erpn_d2`, which defer importing torch."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
        return sys.orig_argv[-len(sys.argv)] == __name__
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in ("erpn", "erpn.exe")


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(".plugin", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not _is_cli_process():
    with disable_gc():  # collections would slow the import of torch
        from .plugin import (
            ProposalRecallEvaluator,
            adapt,
            add_erpn_config,
            build_evaluator,
            model_zoo,
            modeling,
            register_dataset,
            svm,
        )
