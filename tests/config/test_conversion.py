import pytest
import torch
from detectron2.config import instantiate
from detectron2.data import DatasetCatalog, detection_utils
from detectron2.modeling import build_model

from erpn_d2 import model_zoo
from erpn_d2.modeling import ERPN
from erpn_d2.modeling.meta_arch.channel_order import ChannelOrderCheck
from tests.helpers import flatten_overrides


def test_converted_model_keeps_every_tensor_outside_proposal_stage():
    cfg = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    small = {
        "RESNETS.DEPTH": 18,
        "RESNETS.RES2_OUT_CHANNELS": 64,
        "FPN.OUT_CHANNELS": 16,
        "DEVICE": "cpu",
    }
    cfg.merge_from_list(flatten_overrides({f"MODEL.{key}": value for key, value in small.items()}))
    cfg.DATASETS.TRAIN = ()
    original, converted = build_model(cfg), build_model(model_zoo.convert_to_erpn(cfg))
    missing, unexpected = converted.load_state_dict(original.state_dict(), strict=False)
    assert {key.partition(".")[0] for key in missing + unexpected} == {"proposal_generator"}
    assert type(converted.proposal_generator) is ERPN and cfg.MODEL.PROPOSAL_GENERATOR.NAME == "RPN"


def test_lazy_config_is_converted():
    cfg = model_zoo.get_config("common/models/mask_rcnn_fpn.py")
    cfg.train = {"max_iter": 10}
    with torch.device("cpu"):
        erpn = instantiate(model_zoo.convert_to_erpn(cfg).model.proposal_generator)
    assert (erpn.in_features, erpn.anchor_generator.strides) == (["p3", "p4", "p5"], [8, 16, 32])


def test_one_stage_detector_is_rejected():
    with pytest.raises(ValueError, match="two-stage"):
        model_zoo.convert_to_erpn(model_zoo.get_config("COCO-Detection/retinanet_R_50_FPN_1x.yaml"))


def test_tutorial_mapper_is_rejected_for_rgb_model(synthetic_dataset):
    def map_record(record):
        image = detection_utils.read_image(record["file_name"], format="BGR")[8:, :90]
        return record | {"image": torch.as_tensor(image.transpose(2, 0, 1).astype("float32"))}

    records = list(map(map_record, DatasetCatalog.get("synthetic_train")[:8]))
    ChannelOrderCheck("BGR").add_records(records)
    with pytest.raises(ValueError, match=r'swaps red and blue.*format="RGB"'):
        ChannelOrderCheck("RGB").add_records(records)
