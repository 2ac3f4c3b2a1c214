_BASE_: ../ssd/ssd.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE: {NAME: DSODNet}
