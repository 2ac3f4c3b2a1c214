_BASE_: Base-ERPN.yaml
MODEL:
  WEIGHTS: "imagenet:"  # those of TIMM.NAME
  BACKBONE:
    FREEZE_AT: 5
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  DFPN:
    TRUNK: ViTAdapter
    TRUNK_GRADIENT: 1.0
  ROI_HEADS:
    IOU_THRESHOLDS: [0.5]  # frozen features give less precise proposals
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 5  # the features have a stride of 16, so finer bins add little
