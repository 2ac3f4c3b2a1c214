_BASE_: ../Base-RPN-Proposals.yaml
MODEL:
  BACKBONE: {NAME: HyperFeatures}
  RPN: {IN_FEATURES: [hyper]}
  ROI_HEADS: {IN_FEATURES: [hyper]}
  ROI_BOX_HEAD: {NUM_CONV: 1, CONV_DIM: 63}
