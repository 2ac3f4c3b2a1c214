# ERPN alone. Evaluation saves its proposals as box_proposals.pkl, for fast_rcnn.yaml.
_BASE_: ../erpn_R_18.yaml
MODEL:
  META_ARCHITECTURE: ProposalNetwork
