_BASE_: ../Base-One-Stage.yaml
MODEL:
  META_ARCHITECTURE: SingleShotDetector
  BACKBONE: {NAME: SSDResNet}
