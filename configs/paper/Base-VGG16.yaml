# The base of the paper's four models. The paper's table of hyperparameters was not available,
# so the second stage and the schedule follow Faster R-CNN. See docs/method.md.
MODEL:
  META_ARCHITECTURE: RCNNWithProposals
  WEIGHTS: imagenet:vgg16.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: VGG16Trunk
  RPN:
    IN_FEATURES: [conv5]
    CONV_DIMS: [512]
    SMOOTH_L1_BETA: 0.111
  ERPN:
    JITTERED_ROIS: 0
    VOTE_THRESH: 1.0
  ROI_HEADS:
    NAME: ERPNROIHeads
    IN_FEATURES: [conv5]
    NUM_CLASSES: 20
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_TYPE: ROIPool
    POOLER_RESOLUTION: 7
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: (600,)
  MAX_SIZE_TRAIN: 1000
  MIN_SIZE_TEST: 600
  MAX_SIZE_TEST: 1000
DATASETS:
  TRAIN: ("voc_2007_trainval", "voc_2012_trainval")
  TEST: ("voc_2007_test",)
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.0005
  STEPS: (50000,)
  MAX_ITER: 70000
VERSION: 2
