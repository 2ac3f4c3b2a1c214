# ERPN as published: ERPNb with the PSO-SVM as the object/background classifier.
_BASE_: erpn_b_VGG16.yaml
MODEL:
  ERPN:
    REFINER: AnchorRefiner
    SVM:
      ENABLED: True
      BANK_IMAGES: 32
