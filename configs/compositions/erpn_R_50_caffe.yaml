# For the backbone of a checkpoint from Detectron2's model zoo: Caffe's strides and input format.
_BASE_: ../erpn_R_50.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl  # or any R-50 Faster R-CNN FPN checkpoint
  PIXEL_MEAN: [103.530, 116.280, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  DFPN: {TRUNK: build_resnet_backbone}
  RESNETS: {OUT_FEATURES: [res2, res3, res4, res5]}
INPUT: {FORMAT: BGR}
