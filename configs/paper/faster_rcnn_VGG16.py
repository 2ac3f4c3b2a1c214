"""The paper's baseline, on Faster R-CNN's VOC schedule."""
# ruff: noqa: F401

from ..common.models.faster_rcnn_vgg16 import model
from ..common.schedule import lr_multiplier, optimizer, train
from ..common.voc import dataloader

optimizer.lr = 0.002
optimizer.weight_decay = 0.0005

lr_multiplier.scheduler["values"] = [1.0, 0.1]
lr_multiplier.scheduler.milestones = [50000, 70000]
lr_multiplier.warmup_length = 1000 / 70000

train.max_iter = 70000
train.init_checkpoint = "imagenet:vgg16.tv_in1k"
