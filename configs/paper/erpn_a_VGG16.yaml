# ERPNa: Faster R-CNN with the interspersed anchors.
_BASE_: Base-VGG16.yaml
MODEL:
  PROPOSAL_GENERATOR:
    NAME: ERPN
  ANCHOR_GENERATOR:
    NAME: InterspersedAnchorGenerator
  RPN:
    HEAD_NAME: ERPNHead
    NMS_THRESH: 0.75
    POST_NMS_TOPK_TEST: 200
  ERPN:
    INSIDE_ONLY: True
    ASSIGNER: SampledAssigner
    LOSS: LogLoss
    HEAD:
      PER_CELL: False
      PRIOR: 0.5
    SVM:
      ENABLED: False
