"""The second stage: RoI sampling, pooling, the box head, the predictor and post-processing.

Shape letters in this package:
    N: images
    G: ground-truth boxes per image, padded
    M: proposals per image, padded
    S: sampled RoIs per image, padded
    D: detections per image, padded
    R: RoIs of the whole batch, without padding
    K: foreground classes
    T: box passes
"""
