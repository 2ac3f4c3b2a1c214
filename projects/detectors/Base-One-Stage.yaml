# The weights, input and schedule of erpn_R_18. As `erpn train` expects, the class count and the
# test thresholds are read from MODEL.ROI_HEADS.
_BASE_: ../../configs/erpn_R_18.yaml
MODEL:
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.01
    NMS_THRESH_TEST: 0.45
