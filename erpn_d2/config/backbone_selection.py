"""Completing a YAML config in which one key implies another backbone."""

import re
from typing import Any

from ..checkpoint.file_names import CONFIG_FILE, RECORD_FILE
from ..checkpoint.shipped import VOC_NAME, VOC_PRESET
from ..checkpoint.weights import find_local_checkpoint
from ..modeling.backbone.imagenet import SCHEME
from .adapter import ConfigAdapter
from .loading import open_stored_config
from .presets import PRESETS
from .settings import Setting, Settings
from .yacs_adapter import YacsAdapter

# What a trained detector's weights depend on.
_DETECTOR_SETTINGS: tuple[Setting[Any], ...] = (
    Settings.bottom_up_name,
    Settings.timm_name,
    Settings.freeze_at,
    Settings.bottom_up_gradient,
    Settings.pooler_resolution,
    Settings.roi_iou_thresholds,
)
# Other than the ResNets that `ResNetTrunk` builds. A file has a suffix or a directory instead.
_TIMM_WEIGHTS = re.compile(
    rf"{SCHEME}(?:timm/)?(?!resnet(?:18|34|50|101|152)\.)(\w+\.(?!(?:safetensors|pth|pt|bin)$)[\w.-]+)"
)


def configure_backbone(config: ConfigAdapter) -> None:
    """Let `MODEL.WEIGHTS` or `MODEL.TIMM.NAME` alone select the backbone and its weights."""
    if config.backbone_name != "DFPN":
        if (
            config.weights == VOC_NAME
            and not config.backbone_name
            and config.bottom_up_name != "ViTAdapter"
        ):
            raise ValueError(
                f"{config.keys[Settings.weights]} {VOC_NAME} needs the DINOv2 backbone. Pass "
                f"--config-file {VOC_PRESET}, or its .py version."
            )
        return
    if source := _load_source_config(config):
        for setting in _DETECTOR_SETTINGS:
            config.set_default(setting, source.get_value(setting))
    elif Settings.timm_name in config.explicit_settings:
        _select_timm_backbone(config)
        if config.bottom_up_name == "TimmTrunk":
            config.set_default(Settings.weights, SCHEME)
    elif Settings.weights in config.explicit_settings and (
        match := _TIMM_WEIGHTS.fullmatch(config.weights or "")
    ):
        _select_timm_backbone(config)
        config.timm_name = match[1]


def _load_source_config(config: ConfigAdapter) -> ConfigAdapter | None:
    """Return the YAML config of the initial weights, if they are `voc` or need another backbone."""
    if config.weights == VOC_NAME:
        return YacsAdapter.from_file(PRESETS / VOC_PRESET)
    path = find_local_checkpoint(config.weights or "")
    if not (path and path.with_name(RECORD_FILE).is_file()):
        return None
    source = open_stored_config(path.with_name(CONFIG_FILE), False)
    has_other_backbone = source.bottom_up_name != config.bottom_up_name
    return source if source.backbone_name == "DFPN" and has_other_backbone else None


def _select_timm_backbone(config: ConfigAdapter) -> None:
    if config.bottom_up_name == "ResNetTrunk":
        config.set_default(Settings.bottom_up_name, "TimmTrunk")
