# ERPNb: ERPNa with DFPN and the weighted loss.
_BASE_: erpn_a_VGG16.yaml
MODEL:
  BACKBONE:
    NAME: DFPN
  DFPN:
    TRUNK: VGG16Trunk
    IN_FEATURES: [conv2, conv3, conv5]
    LEVEL_CHANNELS: 128
    NARROW: False
    FUSE_STRIDE: 4
    OUT_CHANNELS: 0
    TRUNK_GRADIENT: 1.0
    NORM: BN
  RPN:
    IN_FEATURES: [dfpn]
  ROI_HEADS:
    IN_FEATURES: [dfpn]
  ERPN:
    LOSS: WeightedLogLoss
