"""The trained detector that is installed with the package."""

import logging
from pathlib import Path

from ..utils.files import PathLike
from .file_names import CONFIG_FILE, FINAL_CHECKPOINT

VOC_NAME = "voc"
VOC_PRESET = "erpn_DINOv2_S.yaml"
# A run directory. Its checkpoint names the frozen backbone's weights instead of containing them.
VOC_DIRECTORY = Path(__file__).resolve().parent / VOC_NAME

logger = logging.getLogger("detectron2.erpn")


def resolve_run_path(path: PathLike) -> Path:
    """Return the directory of the string "voc", or else `path`. So "./voc" is a local path."""
    if path != VOC_NAME:
        return Path(path).expanduser()
    if Path(VOC_NAME, CONFIG_FILE).exists():
        logger.warning("voc is the installed model. For the run directory here, pass ./voc.")
    return VOC_DIRECTORY


def resolve_weights_name(weights: str) -> str:
    """Return the checkpoint of "voc", or else `weights`."""
    return str(VOC_DIRECTORY / FINAL_CHECKPOINT) if weights == VOC_NAME else weights
