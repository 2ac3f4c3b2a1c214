"""A linear classifier on the backbone's coarsest feature map."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import roi_align
from .centering import Centering

_SAMPLING_RATIO = 4
_REFERENCE_CHANNELS = 512


class ClassShortcut(nn.Module):
    """Computes class logits from RoI-averaged features, to be added to the predictor's logits.

    Classes are nearly linearly separable in the pretrained backbone's last level, whereas the
    narrow DFPN output is trained from scratch.

    Args:
        in_feature: name of the input feature map.
        channels, stride: of that feature map.
        num_classes: K, the number of foreground classes.
    """

    def __init__(self, *, in_feature: str, channels: int, stride: int, num_classes: int) -> None:
        super().__init__()
        self.in_feature, self.stride = in_feature, stride
        self.centring = Centering(channels)
        self.cls_score = nn.Linear(channels, num_classes + 1)
        for parameter in self.cls_score.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        """Return (R, K + 1) logits for (R, 5) `rois` of image index and box."""
        feature_map, channels = features[self.in_feature], self.cls_score.in_features
        if not torch.jit.is_tracing() and feature_map.shape[1] != channels:
            raise ValueError(
                f"ClassShortcut's channels ({channels}) must equal those of the feature map "
                f"{self.in_feature!r} ({feature_map.shape[1]})"
            )
        pooled = roi_align(feature_map, rois, (1, 1), 1 / self.stride, _SAMPLING_RATIO).flatten(1)
        # The norm is made independent of `channels`, so one learning rate works for all backbones.
        scale = (_REFERENCE_CHANNELS / channels) ** 0.5
        return self.cls_score(self.centring(scale * F.layer_norm(pooled, [channels])))
