"""The first stage: anchors, dense head, assignment, losses and proposal selection.

Shape letters in this package:
    N: images
    L: feature levels
    A: anchors per position
    R: anchors per image, ordered by level, row, column and anchor
    G: ground-truth boxes per image, padded to the maximum of the batch
    P: positive anchors per image, padded
    M: proposals per image, padded
"""
