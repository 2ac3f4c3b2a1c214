# Faster R-CNN on a ResNet-18, with Detectron2's RPN and anchors. It has no module of ERPN.
_BASE_: Base-ERPN-Proposals.yaml
MODEL:
  BACKBONE: {NAME: ResNetTrunk}
  PROPOSAL_GENERATOR: {NAME: RPN}
  ANCHOR_GENERATOR: {NAME: DefaultAnchorGenerator, OFFSET: 0.5}
  RPN:
    HEAD_NAME: StandardRPNHead
    IN_FEATURES: [res4]
    LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: (1.0, 1.0, 1.0, 1.0)
