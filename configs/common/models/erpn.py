"""The recommended detector: ResNet-18, DFPN, fitted anchors and SVM re-ranking.

The `Feature*` nodes read strides and channel counts from the backbone when the model is built, so
`model.backbone` and `model.backbone.bottom_up` can be replaced without further changes.
"""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler

from erpn_d2.data import TrainingBoxSizes
from erpn_d2.modeling import (
    DFPN,
    ERPN,
    AnchorCount,
    CandidateRefiner,
    CentredBoxHead,
    ClassShortcut,
    ERPNHead,
    ERPNROIHeads,
    FeatureChannels,
    FeatureScale,
    FeatureStride,
    FittedAnchorGenerator,
    OptionalValue,
    OutputChannels,
    QualityAssigner,
    RCNNWithProposals,
    ResNetTrunk,
    VarifocalLoss,
    VotingOutputLayers,
)
from erpn_d2.svm import ParticleSwarm

_BACKBONE = {"module": "${model.backbone}"}
_RESIZE = "dataloader.train.mapper.augmentations.0"


def _get_optional(reference, default):
    return L(OptionalValue)(source={"value": reference}, default=default)


model = L(RCNNWithProposals)(
    backbone=L(DFPN)(
        # `depth` defaults to 18. A command-line override is merged into this node, so setting it
        # here would also pass it to a backbone of another class.
        bottom_up=L(ResNetTrunk)(freeze_at=2),
        in_features=[],  # all levels
        level_channels=64,
        narrow=True,
        wide_top=True,
        fuse_stride=8,
        out_stride=8,
        out_channels=128,
        trunk_gradient=0.1,
        norm="BN",
    ),
    proposal_generator=L(ERPN)(
        in_features=["dfpn"],
        head=L(ERPNHead)(
            in_channels=L(FeatureChannels)(source=_BACKBONE, feature="${...in_features.0}"),
            num_anchors=L(AnchorCount)(
                source={"module": "${model.proposal_generator.anchor_generator}"}
            ),
            conv_dims=[-1],
            per_cell=True,
            prior=0.01,
            normalize=True,
            norm="BN",
        ),
        anchor_generator=L(FittedAnchorGenerator)(
            strides=[L(FeatureStride)(source=_BACKBONE, feature="${....in_features.0}")],
            # With another mapper, the anchors are fitted to the first batches instead.
            box_sizes=L(TrainingBoxSizes)(
                names=_get_optional("${dataloader.train.dataset.names}", []),
                short_edges=_get_optional(f"${{{_RESIZE}.short_edge_length}}", 0),
                max_size=_get_optional(f"${{{_RESIZE}.max_size}}", 0),
            ),
            per_position=4,
        ),
        assigner=L(QualityAssigner)(candidates=20, positives=6),
        loss=L(VarifocalLoss)(alpha=0.75, gamma=2.0, box_weight=5.0),
        refiner=L(CandidateRefiner)(
            candidates=200,
            reserves=100,
            reserve_nms_thresh=0.9,
            search=L(ParticleSwarm)(
                particles=12, steps=5, c_range=[0.01, 35000.0], gamma_range=[0.0001, 0.25]
            ),
            folds=10,
            period=200,
            bank_images=256,
            max_samples=1024,
            search_samples=256,
            max_iter="${train.max_iter}",
            seed="${train.seed}",
        ),
        box2box_transform=L(Box2BoxTransform)(weights=[5.0, 5.0, 2.5, 2.5]),
        pre_nms_topk=[2000, 2000],  # training, inference
        post_nms_topk=[200, 100],
        nms_thresh=0.7,
        inside_only=False,
        loss_weight=0.4,
    ),
    roi_heads=L(ERPNROIHeads)(
        num_classes=80,
        batch_size_per_image=128,
        positive_fraction=0.5,
        proposal_matcher=L(Matcher)(thresholds=[0.6], labels=[0, 1]),
        jittered_rois=64,
        class_balance=1.0,
        seed="${train.seed}",
        box_in_features=["dfpn"],
        box_pooler=L(ROIPooler)(
            output_size=7,
            scales=[L(FeatureScale)(source=_BACKBONE, feature="${....box_in_features.0}")],
            sampling_ratio=2,
            pooler_type="ROIAlignV2",
        ),
        box_head=L(CentredBoxHead)(
            input_shape=L(ShapeSpec)(
                channels=L(FeatureChannels)(source=_BACKBONE, feature="${....box_in_features.0}"),
                height="${...box_pooler.output_size}",
                width="${...box_pooler.output_size}",
            ),
            conv_dims=[],
            fc_dims=[512, 512],
        ),
        box_predictor=L(VotingOutputLayers)(
            input_shape=L(ShapeSpec)(
                channels=L(OutputChannels)(source={"module": "${model.roi_heads.box_head}"})
            ),
            num_classes="${..num_classes}",
            box2box_transform=L(Box2BoxTransform)(weights=[20.0, 20.0, 10.0, 10.0]),
            cls_agnostic_bbox_reg=True,
            box_reg_loss_type="smooth_l1",
            loss_weight={"loss_box_reg": 1.0},
            test_score_thresh=0.05,
            test_nms_thresh=0.5,
            test_topk_per_image=100,
            vote_thresh=0.6,
            objectness_power=0.5,
        ),
        class_shortcut=L(ClassShortcut)(
            in_feature="top",
            channels=L(FeatureChannels)(source=_BACKBONE, feature="${..in_feature}"),
            stride=L(FeatureStride)(source=_BACKBONE, feature="${..in_feature}"),
            num_classes="${..num_classes}",
        ),
        box_passes=2,
    ),
    pixel_mean=[123.675, 116.28, 103.53],
    pixel_std=[58.395, 57.12, 57.375],
    input_format="RGB",
    compile=False,
)
