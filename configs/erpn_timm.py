# ruff: noqa: F401

from detectron2.config import LazyCall as L

from erpn_d2.modeling import TimmTrunk

from .erpn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(TimmTrunk)(name="convnext_tiny.fb_in22k", freeze_at=2)
train.init_checkpoint = "imagenet:"  # the weights of `name`
