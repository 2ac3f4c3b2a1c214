"""Tensor operations, and fast equivalents of Detectron2's layers."""

from .boxes import generalized_iou, iou
from .nms import nms
from .roi_align import roi_align

__all__ = ["generalized_iou", "iou", "nms", "roi_align"]
