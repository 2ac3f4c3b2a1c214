# Fast R-CNN's second stage on the backbone and the proposals of erpn_R_18.
_BASE_: ../../configs/erpn_R_18.yaml
MODEL:
  ROI_HEADS:
    NAME: StandardROIHeads
    POSITIVE_FRACTION: 0.25
    IOU_THRESHOLDS: [0.5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    POOLER_TYPE: ROIPool
    BBOX_REG_WEIGHTS: (10.0, 10.0, 5.0, 5.0)
