"""Backbones: pretrained networks, and the DFPN that fuses their feature maps."""

from .dfpn import DFPN
from .fpn import build_pretrained_fpn_backbone
from .laterals import DirectLateral, NarrowLateral, WideLateral
from .resnet import ResNetTrunk
from .timm_backbone import TimmTrunk
from .vgg import VGG16Trunk
from .vit_adapter import ViTAdapter

__all__ = [
    "DFPN",
    "DirectLateral",
    "NarrowLateral",
    "ResNetTrunk",
    "TimmTrunk",
    "VGG16Trunk",
    "ViTAdapter",
    "WideLateral",
    "build_pretrained_fpn_backbone",
]
