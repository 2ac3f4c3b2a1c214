# The paper's baseline: Detectron2's RPN with nine anchors per position.
_BASE_: Base-VGG16.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[128, 256, 512]]
    OFFSET: 0.5
  RPN:
    BOUNDARY_THRESH: 0
    POST_NMS_TOPK_TEST: 300
