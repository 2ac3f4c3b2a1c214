"""The plugin's config keys.

Each default is written once: here, or in `svm`, which does not depend on Detectron2. Constructors
take theirs from `DEFAULTS`, and a key is its argument's name in upper case, so YAML configs, lazy
configs and Python agree.
"""

from typing import Any

from detectron2.config import CfgNode

from ..svm import PSOSVM, FixedParameters, GridSearch, ParticleSwarm
from ..svm.search import C_RANGE, GAMMA_RANGE

DEFAULTS = CfgNode(
    {
        "TIMM": {
            "NAME": "mobilenetv3_large_100",  # the architecture that TimmTrunk builds
        },
        "VIT_ADAPTER": {
            "CHANNELS": 256,  # width of the layers that merge the ViT's blocks
            "DILATIONS": (1, 2, 4, 6),  # of its residual blocks, one each
        },
        "DFPN": {
            "TRUNK": "ResNetTrunk",  # or VGG16Trunk, TimmTrunk, ViTAdapter, any registered backbone
            "IN_FEATURES": [],  # bottom_up levels to fuse; empty: all
            "LEVEL_CHANNELS": 64,  # width of each level before they are concatenated
            "NARROW": True,  # a 1x1 convolution narrows each level before its deconvolution
            "WIDE_TOP": False,  # a level that is upsampled k times keeps k times the channels
            "FUSE_STRIDE": 8,  # stride at which the levels are concatenated
            "OUT_STRIDE": 8,  # stride of the output; pooled down from FUSE_STRIDE
            "OUT_CHANNELS": 128,  # width of the final 1x1 convolution; 0: none
            "TRUNK_GRADIENT": 0.1,  # factor on the gradient that reaches bottom_up
            "NORM": "GN",  # IN (instance norm), GN, BN, SyncBN or "" for none
        },
        "ERPN": {
            "COMPILE": False,  # run RCNNWithProposals through torch.compile and CUDA graphs
            "INSIDE_ONLY": False,  # ignore anchors that cross the border, in training and testing
            "ASSIGNER": "QualityAssigner",  # or SampledAssigner (the paper's)
            "LOSS": "VarifocalLoss",  # or WeightedLogLoss (the paper's), LogLoss
            "REFINER": "CandidateRefiner",  # or AnchorRefiner (the paper's)
            "JITTERED_ROIS": 32,  # jittered ground-truth boxes per image; at most 24 per class
            "CLASS_BALANCE": 0.0,  # 0: RoIs are sampled evenly over objects; 1: over classes
            "CLASS_SHORTCUT": False,  # class logits also come from the backbone's coarsest map
            "BOX_PASSES": 1,  # at inference, the box head runs again on its own boxes
            "OBJECTNESS_POWER": 0.0,  # scores are multiplied by objectness to this power
            "VOTE_THRESH": 0.6,  # minimum IoU for box voting; 1: no voting
            "HEAD": {
                "PER_CELL": True,  # each cell of the 2x2 window has its own predictor weights
                "PRIOR": 0.01,  # objectness before training
                "NORMALIZE": False,  # the hidden layers have a norm
                "NORM": "IN",  # which one, as in DFPN.NORM
            },
            "SCALED_ANCHORS": {
                # Square roots of the areas, for the two colors of the checkerboard.
                "SCALES": [[150, 300, 450, 550], [50, 100, 250, 400]],
                "REFERENCE_SIZE": 600,  # short edge at which SCALES apply; they scale with it
            },
            "FITTED_ANCHORS": {
                "PER_POSITION": 4,  # a 2x2 window holds four times as many shapes
            },
            "QUALITY_ASSIGNER": {
                "CANDIDATES": 20,  # anchors considered for each ground-truth box
                "POSITIVES": 6,  # of which this many become positives
            },
            "VARIFOCAL_LOSS": {
                "ALPHA": 0.75,  # weight of negatives
                "GAMMA": 2.0,  # focal exponent for negatives
                "BOX_WEIGHT": 5.0,  # weight of the GIoU loss
            },
            "LOG_LOSS": {
                "ETA": 1.5,  # slope of WeightedLogLoss's sigmoid coefficients
                "BOX_WEIGHT": 4.0,  # the paper's lambda
                "BOX_NORMALIZER": 1100.0,  # the paper's N_reg
            },
            "SVM": {
                "ENABLED": True,  # False: the network's objectness ranks the proposals
                "SEARCH": "ParticleSwarm",  # or GridSearch, FixedParameters
                "FOLDS": PSOSVM.folds,  # of the cross-validation that evaluates (C, gamma)
                "PERIOD": 200,  # iterations between refits; the last iteration always refits
                "BANK_IMAGES": 256,  # recent images that a refit samples from, per process
                "MAX_SAMPLES": 1024,  # samples in a fit, so the maximum number of support vectors
                "SEARCH_SAMPLES": 256,  # of which the search uses this many
                "CANDIDATES": 200,  # boxes kept by NMS that CandidateRefiner re-ranks
                "RESERVES": 100,  # boxes suppressed by NMS that it may restore
                "RESERVE_NMS_THRESH": 0.9,  # the looser NMS that those must pass
                "SWARM": {
                    "PARTICLES": ParticleSwarm.particles,  # (C, gamma) pairs tried at each step
                    "STEPS": ParticleSwarm.steps,  # at the first refit; decays to 0 at the last
                    "C_RANGE": C_RANGE,  # searched in log scale, by the grid too
                    "GAMMA_RANGE": GAMMA_RANGE,  # likewise
                },
                "GRID": {
                    "POINTS": GridSearch.points,  # values of each parameter
                },
                "FIXED": {
                    "C": FixedParameters.C,  # penalty on samples inside the margin
                    "GAMMA": FixedParameters.gamma,  # inverse squared width of the kernel
                },
            },
        },
    }
)
DEFAULTS.freeze()

# Keys outside MODEL. Detectron2's own trainers do not read them.
TRAINING_DEFAULTS: dict[str, dict[str, Any]] = {
    "SOLVER": {
        "OPTIMIZER": "",  # SGD or ADAMW; "": ADAMW in `erpn train`, unless BASE_LR is set
        "BACKBONE_MULTIPLIER": 1.0,  # factor on the learning rate of the pretrained layers
        "MAX_GRADIENT_NORM": 1.0,  # ADAMW clips the norm of all gradients to this; 0: off
        "WEIGHT_AVERAGING": 0.0,  # time constant of the EMA, as a fraction of the iterations
        "KEEP_BEST": False,  # keep the weights with the best validation AP
    },
    "INPUT": {
        "JITTER": False,  # scale jitter, cropping and color jitter
    },
}


def add_erpn_config(cfg: CfgNode) -> None:
    """Add the plugin's keys to `cfg`. Keys that are already there keep their values."""
    defaults = DEFAULTS.clone()
    defaults.defrost()
    for name, section in defaults.items():
        cfg.MODEL.setdefault(name, section)
    for section_name, values in TRAINING_DEFAULTS.items():
        for name, value in values.items():
            cfg[section_name].setdefault(name, value)


def to_kwargs(section: CfgNode) -> dict[str, Any]:
    """Return a config section's keys, without its subsections, as keyword arguments."""
    return {key.lower(): value for key, value in section.items() if not isinstance(value, CfgNode)}
