# Fast R-CNN on precomputed proposals. Set DATASETS.PROPOSAL_FILES_TRAIN and _TEST.
_BASE_: ../erpn_R_18.yaml
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  LOAD_PROPOSALS: True
  PROPOSAL_GENERATOR: {NAME: PrecomputedProposals}
