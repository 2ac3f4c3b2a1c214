_BASE_: ../Base-RPN-Proposals.yaml
MODEL:
  ROI_HEADS: {NAME: IONROIHeads, IN_FEATURES: [res3, res4, res5]}
  ROI_BOX_HEAD: {POOLER_RESOLUTION: 5}
