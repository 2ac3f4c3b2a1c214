"""The baselines: Detectron2's Faster R-CNN FPN on ERPN's backbone, unchanged and lightweight."""

import copy
import functools
import itertools
import os

from detectron2.config import CfgNode

from ..config.adapter import ConfigAdapter
from ..config.loading import ConfigSource, load_config
from ..config.presets import MODEL_ZOO, PRESETS, find_config, is_builtin_config
from ..config.settings import ALL_SETTINGS, Settings, get_max_edge_length

BASELINE_NAMES = ("stock", "stock-light")
# The sections and keys that every baseline takes from ERPN's config.
SHARED_KEYS = (
    "INPUT",
    "SOLVER",
    "DATALOADER",
    "TEST",
    "SEED",
    "CUDNN_BENCHMARK",
    "MODEL.DEVICE",
    "MODEL.ERPN.COMPILE",
)

_BASELINE_CONFIG = MODEL_ZOO / "COCO-Detection" / "faster_rcnn_R_50_FPN_1x.yaml"
_BOTTOM_UP_NAMES = ("ResNetTrunk", "VGG16Trunk", "TimmTrunk", "ViTAdapter")
_REFERENCE_SHORT_EDGE = 800  # the input size that the anchors of that config are for
_MIN_ANCHOR_SCALE = 0.5  # smaller anchors would leave gaps at their levels' strides
_LIGHT_OVERRIDES = {
    "MODEL.FPN.OUT_CHANNELS": 128,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 128,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 512,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 200,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 100,
}


def build_baseline_config(
    config: ConfigAdapter, name: str = "stock", short_edge: int | None = None
) -> ConfigAdapter:
    """Build a Faster R-CNN FPN config with the backbone, weights, input and solver of `config`.

    Args:
        config: a YAML config of ERPN. It is not modified.
        name: "stock" keeps Detectron2's FPN and heads. "stock-light" has smaller ones and fewer
            proposals, which separates ERPN's speedup from that of smaller settings.
        short_edge: the input size that "stock-light" scales its anchors to; by default
            `INPUT.MIN_SIZE_TEST`.
    """
    if name not in BASELINE_NAMES:
        raise ValueError(f"name must be one of {', '.join(BASELINE_NAMES)}, got {name!r}.")
    if not isinstance(config.cfg, CfgNode):
        raise ValueError("A baseline needs a YAML config, got a lazy config.")
    # Another backbone reads keys that the baseline does not copy, such as Caffe's strides.
    if (bottom_up_name := config.cfg.MODEL.DFPN.TRUNK) not in _BOTTOM_UP_NAMES:
        raise ValueError(
            f"A baseline needs MODEL.DFPN.TRUNK to be one of {', '.join(_BOTTOM_UP_NAMES)}, got "
            f"{bottom_up_name}."
        )
    baseline = load_config(_BASELINE_CONFIG)
    baseline.explicit_settings = set(config.explicit_settings)
    copy_shared_keys(config.cfg, baseline.cfg)
    _copy_model_keys(config.cfg, baseline.cfg)
    if name == "stock-light":
        default_edge = get_max_edge_length(config.min_size_test)
        _apply_light_settings(baseline.cfg, default_edge if short_edge is None else short_edge)
    return baseline


def convert_to_yaml(config: ConfigAdapter, source: ConfigSource) -> ConfigAdapter:
    """Return a YAML `config` itself, or a lazy preset's YAML version with its explicit settings.

    Args:
        source: what `config` was loaded from.
    """
    if isinstance(config.cfg, CfgNode):
        return config
    path = find_config(source) if isinstance(source, str | os.PathLike) else None
    yaml_paths = (
        list(PRESETS.rglob(f"{path.stem}.yaml")) if path and is_builtin_config(path) else []
    )
    if not yaml_paths:
        raise ValueError("A baseline needs a YAML config or a preset, got another lazy config.")
    if config.cfg.model.backbone != load_config(path).cfg.model.backbone:
        raise ValueError("To give the baselines another backbone, use the preset's YAML version.")
    yaml_config = load_config(yaml_paths[0])
    yaml_config.explicit_settings = config.explicit_settings & yaml_config.keys.keys()
    for setting in ALL_SETTINGS:  # in order: the warmup is a fraction of `max_iter`
        value = config.get_value(setting)
        if setting in yaml_config.explicit_settings and value is not None:
            is_single_size = setting == Settings.min_size_train and isinstance(value, int)
            yaml_config.set_value(setting, (value,) if is_single_size else value)
    return yaml_config


def copy_shared_keys(source: CfgNode, target: CfgNode) -> None:
    """Replace each of `SHARED_KEYS` in `target` with a copy of that in `source`."""
    for *sections, name in (key.split(".") for key in SHARED_KEYS):
        value = functools.reduce(getattr, [*sections, name], source)
        functools.reduce(getattr, sections, target)[name] = copy.deepcopy(value)


def _copy_model_keys(source: CfgNode, target: CfgNode) -> None:
    for key in "WEIGHTS", "PIXEL_MEAN", "PIXEL_STD":
        target.MODEL[key] = source.MODEL[key]
    target.MODEL.META_ARCHITECTURE = "RCNNWithProposals"  # GeneralizedRCNN, plus its proposals
    target.MODEL.BACKBONE.FREEZE_AT = source.MODEL.BACKBONE.FREEZE_AT
    target.MODEL.ROI_HEADS.NUM_CLASSES = source.MODEL.ROI_HEADS.NUM_CLASSES
    bottom_up_name = source.MODEL.DFPN.TRUNK
    if source.MODEL.BACKBONE.NAME in ("VGG16Trunk", "TimmTrunk"):
        bottom_up_name = source.MODEL.BACKBONE.NAME
    if bottom_up_name != "ResNetTrunk":
        target.MODEL.BACKBONE.NAME = "build_pretrained_fpn_backbone"
        # The adapter's layers are part of ERPN; the baseline has an FPN in their place.
        target.MODEL.DFPN.TRUNK = "TimmTrunk" if bottom_up_name == "ViTAdapter" else bottom_up_name
        target.MODEL.TIMM.NAME = source.MODEL.TIMM.NAME
    resnets = target.MODEL.RESNETS
    resnets.DEPTH, resnets.NORM = source.MODEL.RESNETS.DEPTH, source.MODEL.RESNETS.NORM
    resnets.RES2_OUT_CHANNELS = 64 if resnets.DEPTH < 50 else 256
    resnets.STRIDE_IN_1X1 = False  # torchvision's layout


def _apply_light_settings(cfg: CfgNode, short_edge: int) -> None:
    cfg.merge_from_list(list(itertools.chain(*_LIGHT_OVERRIDES.items())))
    # A short edge of 0 disables resizing, and keeps the anchors.
    scale = max(short_edge / _REFERENCE_SHORT_EDGE or 1, _MIN_ANCHOR_SCALE)
    anchors = cfg.MODEL.ANCHOR_GENERATOR
    anchors.SIZES = [[size * scale for size in level] for level in anchors.SIZES]
