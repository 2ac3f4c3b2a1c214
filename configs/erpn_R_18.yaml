_BASE_: Base-ERPN.yaml
MODEL:
  WEIGHTS: imagenet:resnet18.tv_in1k
  RESNETS:
    DEPTH: 18
