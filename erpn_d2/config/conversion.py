"""Replacing the proposal stage of a Faster R-CNN config with ERPN."""

import copy
from typing import Any

from detectron2.config import CfgNode, LazyCall, LazyConfig
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf

from ..modeling import RCNNWithProposals
from ..modeling.derived_values import FeatureStride
from .defaults import add_erpn_config
from .presets import DEFAULT_PRESET
from .yacs_adapter import YacsAdapter

_RPN_KEYS = (
    *("HEAD_NAME", "NMS_THRESH", "LOSS_WEIGHT", "BBOX_REG_WEIGHTS", "CONV_DIMS"),
    *(f"{stage}_NMS_TOPK_{phase}" for stage in ("PRE", "POST") for phase in ("TRAIN", "TEST")),
)
# At stride 4 the head would cost three times as much as on all other levels together.
_PYRAMID_LEVELS = ["p3", "p4", "p5"]


def convert_to_erpn[Config: (CfgNode, DictConfig)](cfg: Config) -> Config:
    """Return a copy of a Faster, Mask or Cascade R-CNN config with ERPN as its proposal stage.

    The backbone, the FPN, the RoI heads, the input format and the weights stay, so its checkpoints
    load. Only the new stage is untrained. It gives 100 proposals instead of 1,000.
    """
    cfg = copy.deepcopy(cfg)
    if isinstance(cfg, CfgNode):
        _convert_yaml_config(cfg)
    else:
        _convert_lazy_config(cfg)
    return cfg


def _select_levels(in_features: list[str]) -> list[str]:
    return _PYRAMID_LEVELS.copy() if set(_PYRAMID_LEVELS) <= set(in_features) else in_features


def _convert_yaml_config(cfg: CfgNode) -> None:
    cfg.defrost()
    add_erpn_config(cfg)
    model, preset = cfg.MODEL, YacsAdapter.from_file(DEFAULT_PRESET).cfg.MODEL
    if model.PROPOSAL_GENERATOR.NAME != "RPN" or model.META_ARCHITECTURE == "RetinaNet":
        raise ValueError(
            f"Expected a two-stage detector with an RPN, got {model.META_ARCHITECTURE} with "
            f"MODEL.PROPOSAL_GENERATOR.NAME {model.PROPOSAL_GENERATOR.NAME}."
        )
    if model.META_ARCHITECTURE == "GeneralizedRCNN":
        model.META_ARCHITECTURE = preset.META_ARCHITECTURE
    model.PROPOSAL_GENERATOR.NAME = preset.PROPOSAL_GENERATOR.NAME
    model.ANCHOR_GENERATOR.NAME = preset.ANCHOR_GENERATOR.NAME
    model.ERPN.HEAD, model.ERPN.SVM = preset.ERPN.HEAD, preset.ERPN.SVM
    model.RPN.update({key: preset.RPN[key] for key in _RPN_KEYS})
    model.RPN.IN_FEATURES = _select_levels(list(model.RPN.IN_FEATURES))
    # The levels share the head, and one set of running statistics would fit none of them.
    model.ERPN.HEAD.NORMALIZE = len(model.RPN.IN_FEATURES) == 1


def _convert_lazy_config(cfg: Any) -> None:
    def get_target(key: str) -> Any:
        target = OmegaConf.select(cfg, f"{key}._target_")
        return locate(target) if isinstance(target, str) else target

    if get_target("model.proposal_generator") is not RPN:
        raise ValueError("Expected a lazy config whose model.proposal_generator is an RPN.")
    if get_target("model") is GeneralizedRCNN:
        cfg.model._target_ = RCNNWithProposals
    levels = _select_levels(list(cfg.model.proposal_generator.in_features))
    erpn = LazyConfig.load(str(DEFAULT_PRESET.with_suffix(".py"))).model.proposal_generator
    erpn.in_features, erpn.head.normalize = levels, len(levels) == 1
    erpn.anchor_generator.strides = [
        LazyCall(FeatureStride)(source={"module": "${model.backbone}"}, feature=level)
        for level in levels
    ]
    if OmegaConf.select(cfg, "train.seed") is None:
        erpn.refiner.seed = 0
    cfg.model.proposal_generator = erpn
