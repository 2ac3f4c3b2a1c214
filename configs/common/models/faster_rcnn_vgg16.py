"""The paper's baseline: Faster R-CNN on VGG-16, with nine anchors per position.

The `Feature*` nodes read strides and channel counts from the backbone when the model is built.
"""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNConvFCHead

from erpn_d2.modeling import (
    AnchorCount,
    ERPNROIHeads,
    FeatureChannels,
    FeatureScale,
    FeatureStride,
    OutputChannels,
    RCNNWithProposals,
    VGG16Trunk,
    VotingOutputLayers,
)

_BACKBONE = {"module": "${model.backbone}"}

model = L(RCNNWithProposals)(
    backbone=L(VGG16Trunk)(freeze_at=2),
    proposal_generator=L(RPN)(
        in_features=["conv5"],
        head=L(StandardRPNHead)(
            in_channels=L(FeatureChannels)(source=_BACKBONE, feature="${...in_features.0}"),
            num_anchors=L(AnchorCount)(
                source={"module": "${model.proposal_generator.anchor_generator}"}
            ),
            conv_dims=[512],
        ),
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[128, 256, 512]],
            aspect_ratios=[[0.5, 1.0, 2.0]],
            strides=[L(FeatureStride)(source=_BACKBONE, feature="${....in_features.0}")],
            offset=0.5,
        ),
        anchor_matcher=L(Matcher)(
            thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True
        ),
        anchor_boundary_thresh=0,
        box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
        batch_size_per_image=256,
        positive_fraction=0.5,
        smooth_l1_beta=0.111,
        pre_nms_topk=[12000, 6000],  # training, inference
        post_nms_topk=[2000, 300],
        nms_thresh=0.7,
    ),
    roi_heads=L(ERPNROIHeads)(
        num_classes=20,
        batch_size_per_image=128,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        jittered_rois=0,
        class_balance=0.0,
        seed="${train.seed}",
        box_in_features=["conv5"],
        box_pooler=L(ROIPooler)(
            output_size=7,
            scales=[L(FeatureScale)(source=_BACKBONE, feature="${....box_in_features.0}")],
            sampling_ratio=0,
            pooler_type="ROIPool",
        ),
        box_head=L(FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(
                channels=L(FeatureChannels)(source=_BACKBONE, feature="${....box_in_features.0}"),
                height="${...box_pooler.output_size}",
                width="${...box_pooler.output_size}",
            ),
            conv_dims=[],
            fc_dims=[1024, 1024],
        ),
        box_predictor=L(VotingOutputLayers)(
            input_shape=L(ShapeSpec)(
                channels=L(OutputChannels)(source={"module": "${model.roi_heads.box_head}"})
            ),
            num_classes="${..num_classes}",
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            cls_agnostic_bbox_reg=False,
            box_reg_loss_type="smooth_l1",
            loss_weight={"loss_box_reg": 1.0},
            test_score_thresh=0.05,
            test_nms_thresh=0.5,
            test_topk_per_image=100,
            vote_thresh=1.0,  # no voting
            objectness_power=0.0,
        ),
        box_passes=1,
    ),
    pixel_mean=[123.675, 116.28, 103.53],
    pixel_std=[58.395, 57.12, 57.375],
    input_format="RGB",
    compile=False,
)
