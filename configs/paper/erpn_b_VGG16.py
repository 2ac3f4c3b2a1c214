"""ERPNb: ERPNa with DFPN and the weighted loss."""
# ruff: noqa: F401

from detectron2.config import LazyCall as L

from erpn_d2.modeling import DFPN, WeightedLogLoss

from .erpn_a_VGG16 import dataloader, lr_multiplier, model, optimizer, train

model.backbone = L(DFPN)(
    bottom_up=model.backbone,
    in_features=["conv2", "conv3", "conv5"],
    level_channels=128,
    narrow=False,
    wide_top=False,
    fuse_stride=4,
    out_stride=8,
    out_channels=0,  # the concatenated levels, without a mixing convolution
    trunk_gradient=1.0,
    norm="BN",
)
model.proposal_generator.in_features = ["dfpn"]
model.roi_heads.box_in_features = ["dfpn"]
model.proposal_generator.loss._target_ = WeightedLogLoss
model.proposal_generator.loss.eta = 1.5
