_BASE_: ../Base-ERPN-Proposals.yaml
MODEL:
  ROI_HEADS: {NAME: RFCNROIHeads}
