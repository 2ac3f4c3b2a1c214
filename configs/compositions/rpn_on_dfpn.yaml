# Detectron2's RPN, with its default head and anchors, on DFPN.
_BASE_: ../erpn_R_18.yaml
MODEL:
  PROPOSAL_GENERATOR: {NAME: RPN}
  ANCHOR_GENERATOR: {NAME: DefaultAnchorGenerator}
  RPN: {HEAD_NAME: StandardRPNHead, LOSS_WEIGHT: 1.0, BBOX_REG_WEIGHTS: [1.0, 1.0, 1.0, 1.0]}
