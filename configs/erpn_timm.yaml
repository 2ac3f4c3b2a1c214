_BASE_: Base-ERPN.yaml
MODEL:
  WEIGHTS: "imagenet:"  # those of TIMM.NAME
  TIMM:
    NAME: convnext_tiny.fb_in22k
  DFPN:
    TRUNK: TimmTrunk
