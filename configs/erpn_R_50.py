# ruff: noqa: F401

from .erpn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.depth = 50
train.init_checkpoint = "imagenet:resnet50.tv_in1k"
