"""The model's modules. Each takes a `CfgNode`, or explicit arguments as in a lazy config."""

from .backbone import DFPN, ResNetTrunk, TimmTrunk, VGG16Trunk, ViTAdapter
from .backbone.base import set_cache_mode
from .backbone.imagenet import encode_weights_source
from .derived_values import (
    AnchorCount,
    FeatureChannels,
    FeatureScale,
    FeatureStride,
    HiddenChannels,
    OptionalValue,
    OutputChannels,
)
from .meta_arch.rcnn import RCNNWithProposals
from .proposal_generator.anchors import FittedAnchorGenerator, InterspersedAnchorGenerator
from .proposal_generator.assignment import ASSIGNER_REGISTRY, QualityAssigner, SampledAssigner
from .proposal_generator.erpn import ERPN
from .proposal_generator.head import ERPNHead
from .proposal_generator.losses import LOSS_REGISTRY, LogLoss, VarifocalLoss, WeightedLogLoss
from .proposal_generator.refined_rpn import RefinedRPN
from .refinement import REFINER_REGISTRY, AnchorRefiner, CandidateRefiner
from .roi_heads.box_head import CentredBoxHead
from .roi_heads.box_predictor import VotingOutputLayers
from .roi_heads.class_shortcut import ClassShortcut
from .roi_heads.roi_heads import ERPNCascadeROIHeads, ERPNROIHeads
from .roi_heads.svm_heads import SVMROIHeads

__all__ = [
    "ASSIGNER_REGISTRY",
    "DFPN",
    "ERPN",
    "LOSS_REGISTRY",
    "REFINER_REGISTRY",
    "AnchorCount",
    "AnchorRefiner",
    "CandidateRefiner",
    "CentredBoxHead",
    "ClassShortcut",
    "ERPNCascadeROIHeads",
    "ERPNHead",
    "ERPNROIHeads",
    "FeatureChannels",
    "FeatureScale",
    "FeatureStride",
    "FittedAnchorGenerator",
    "HiddenChannels",
    "InterspersedAnchorGenerator",
    "LogLoss",
    "OptionalValue",
    "OutputChannels",
    "QualityAssigner",
    "RCNNWithProposals",
    "RefinedRPN",
    "ResNetTrunk",
    "SVMROIHeads",
    "SampledAssigner",
    "TimmTrunk",
    "VGG16Trunk",
    "VarifocalLoss",
    "ViTAdapter",
    "VotingOutputLayers",
    "WeightedLogLoss",
    "encode_weights_source",
    "set_cache_mode",
]
