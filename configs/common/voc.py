"""PASCAL VOC 2007+2012 data loaders, at Faster R-CNN's input size and batch size."""

from .coco import dataloader

dataloader.train.dataset.names = ["voc_2007_trainval", "voc_2012_trainval"]
dataloader.train.mapper.augmentations[0].short_edge_length = [600]
dataloader.train.mapper.augmentations[0].max_size = 1000
dataloader.train.total_batch_size = 2

dataloader.test.dataset.names = "voc_2007_test"
dataloader.test.mapper.augmentations[0].short_edge_length = 600
dataloader.test.mapper.augmentations[0].max_size = 1000
