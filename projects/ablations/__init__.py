"""Ablation studies: `paper` repeats those of the ERPN paper, and `svm` disables the SVM."""
