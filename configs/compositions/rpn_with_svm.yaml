# SVM refinement on Detectron2's RPN. The same key adds it to any Faster R-CNN config.
_BASE_: rpn_on_dfpn.yaml
MODEL:
  PROPOSAL_GENERATOR: {NAME: RefinedRPN}
