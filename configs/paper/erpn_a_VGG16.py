"""ERPNa: Faster R-CNN with the interspersed anchors."""
# ruff: noqa: F401

from detectron2.config import LazyCall as L
from detectron2.modeling.box_regression import Box2BoxTransform

from erpn_d2.modeling import (
    ERPN,
    AnchorCount,
    ERPNHead,
    FeatureChannels,
    FeatureStride,
    InterspersedAnchorGenerator,
    LogLoss,
    SampledAssigner,
)

from .faster_rcnn_VGG16 import dataloader, lr_multiplier, model, optimizer, train

_BACKBONE = {"module": "${model.backbone}"}

model.proposal_generator = L(ERPN)(
    in_features=["conv5"],
    head=L(ERPNHead)(
        in_channels=L(FeatureChannels)(source=_BACKBONE, feature="${...in_features.0}"),
        num_anchors=L(AnchorCount)(
            source={"module": "${model.proposal_generator.anchor_generator}"}
        ),
        conv_dims=[512],
        per_cell=False,
        prior=0.5,
        normalize=False,
    ),
    anchor_generator=L(InterspersedAnchorGenerator)(
        strides=[L(FeatureStride)(source=_BACKBONE, feature="${....in_features.0}")],
        scales=[[150, 300, 450, 550], [50, 100, 250, 400]],
        reference_size=600,
    ),
    assigner=L(SampledAssigner)(
        iou_thresholds=[0.3, 0.7],
        batch_size_per_image=256,
        positive_fraction=0.5,
        seed="${train.seed}",
    ),
    loss=L(LogLoss)(box_weight=4.0, box_normalizer=1100.0, smooth_l1_beta=0.111),
    refiner=None,
    box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
    pre_nms_topk=[12000, 6000],  # training, inference
    post_nms_topk=[2000, 200],
    nms_thresh=0.75,
    inside_only=True,
    loss_weight=1.0,
)
