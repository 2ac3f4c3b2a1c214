# ruff: noqa: F401

from detectron2.config import LazyCall as L

from erpn_d2.modeling import ViTAdapter

from .erpn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(ViTAdapter)(name="vit_small_patch14_dinov2.lvd142m", freeze_at=5)
model.backbone.trunk_gradient = 1.0
model.roi_heads.proposal_matcher.thresholds = [0.5]
model.roi_heads.box_pooler.output_size = 5
train.init_checkpoint = "imagenet:"  # the weights of `name`
