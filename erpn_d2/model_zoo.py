"""The presets by name, as `detectron2.model_zoo` gives its configs, and conversion to ERPN."""

from typing import Any

from detectron2.config import LazyConfig

from .config.conversion import convert_to_erpn
from .config.presets import find_config
from .config.yacs_adapter import YacsAdapter

__all__ = ["convert_to_erpn", "get_config", "get_config_file"]


def get_config_file(config_path: str) -> str:
    """Return the path of a preset or of a config in Detectron2's model zoo.

    Args:
        config_path: such as "erpn_R_18.yaml" or "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml".
    """
    return str(find_config(config_path, allows_local=False))


def get_config(config_path: str) -> Any:
    """Return a `CfgNode` with the plugin's keys for a YAML name; a lazy config for a ".py" one."""
    path = find_config(config_path, allows_local=False)
    return LazyConfig.load(str(path)) if path.suffix == ".py" else YacsAdapter.from_file(path).cfg
