"""The ablations of Chen, Li and Wang (2018)."""
