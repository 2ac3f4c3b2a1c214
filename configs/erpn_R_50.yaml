_BASE_: Base-ERPN.yaml
MODEL:
  WEIGHTS: imagenet:resnet50.tv_in1k
  RESNETS:
    DEPTH: 50
