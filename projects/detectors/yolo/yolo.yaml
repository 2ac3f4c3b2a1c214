_BASE_: ../Base-One-Stage.yaml
MODEL:
  META_ARCHITECTURE: YOLO
  BACKBONE: {NAME: ResNetTrunk}
