# ERPN on Detectron2's FPN. Each level gets 16 of the fitted shapes, by size.
_BASE_: ../erpn_R_18.yaml
MODEL:
  ERPN: {CLASS_SHORTCUT: False}
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS:
    RES2_OUT_CHANNELS: 64  # 256 from depth 50
    STRIDE_IN_1X1: False  # as in torchvision's weights
    OUT_FEATURES: [res3, res4, res5]
  FPN: {IN_FEATURES: [res3, res4, res5], OUT_CHANNELS: 128, NORM: GN}  # training diverges without a norm
  RPN: {IN_FEATURES: [p3, p4, p5]}
  ROI_HEADS: {IN_FEATURES: [p3, p4, p5]}
