# Fitted anchors in Detectron2's RPN. ERPNHead has a predictor for each cell of the 2x2 window.
_BASE_: rpn_on_dfpn.yaml
MODEL:
  ANCHOR_GENERATOR: {NAME: FittedAnchorGenerator}
  RPN: {HEAD_NAME: ERPNHead}
  ERPN: {HEAD: {PRIOR: 0.5}}
