_BASE_: ../ssd/ssd.yaml
MODEL:
  BACKBONE: {NAME: DSSDResNet}
