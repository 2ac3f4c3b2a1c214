# Cascade R-CNN on DFPN and ERPN.
_BASE_: ../erpn_R_18.yaml
MODEL:
  ERPN: {CLASS_SHORTCUT: False, BOX_PASSES: 1}
  ROI_HEADS: {NAME: ERPNCascadeROIHeads, IOU_THRESHOLDS: [0.5]}
