# Keypoint R-CNN on DFPN and ERPN.
_BASE_: ../erpn_R_18.yaml
MODEL:
  KEYPOINT_ON: True
  ROI_HEADS: {NUM_CLASSES: 1}
  ROI_KEYPOINT_HEAD: {CONV_DIMS: [256, 256, 256, 256], POOLER_SAMPLING_RATIO: 2}
DATASETS: {TRAIN: [keypoints_coco_2017_train], TEST: [keypoints_coco_2017_val]}
