# ruff: noqa: F401

from .common.coco import dataloader
from .common.models.erpn import model
from .common.schedule import lr_multiplier, optimizer, train

train.init_checkpoint = "imagenet:resnet18.tv_in1k"
