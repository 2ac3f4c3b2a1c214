import importlib

from detectron2.modeling import build_model

from erpn_d2.engine import load_config
from projects.detectors import CONFIG_PATHS
from tests.helpers import SMALL_OVERRIDES, flatten_overrides

FEW_PROPOSALS = {"MODEL.RPN.POST_NMS_TOPK_TRAIN": 10, "MODEL.RPN.POST_NMS_TOPK_TEST": 5}


def register_detectors():
    """`setup_environment` would also add the plugin's keys to the `get_cfg()` of later tests."""
    for name in CONFIG_PATHS:
        importlib.import_module(f"projects.detectors.{name}.modeling")


def build_detector(name, device="cpu", overrides=None):
    register_detectors()
    cfg = load_config(CONFIG_PATHS[name]).cfg
    values = SMALL_OVERRIDES | FEW_PROPOSALS | {"MODEL.DEVICE": device} | (overrides or {})
    cfg.merge_from_list(flatten_overrides(values))
    return build_model(cfg)
